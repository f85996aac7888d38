"""From Trident's logical plan to the tasks that run it."""
