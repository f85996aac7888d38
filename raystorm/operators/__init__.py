"""What a stage runs. A step is described in the script, and opened in each task."""
