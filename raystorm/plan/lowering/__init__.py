"""Turns each logical node into steps, and refuses one that cannot work on its input."""
