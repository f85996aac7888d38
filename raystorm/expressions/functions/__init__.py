"""What expressions can compute. `table.py` lists it all, by name."""
