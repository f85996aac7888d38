"""Expressions: a tree that is checked when the graph is built, and run on Arrow's kernels."""
