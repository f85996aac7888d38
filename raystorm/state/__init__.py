"""State: the block store on the space, what is built on it, and the stores that users bring.

The block store has four layers, each of which knows only those before it:

- `blocks`: immutable rows, cut into pages that are read one at a time.
- `runs` and `timeline`: blocks kept in order of key hash, or of the time when rows are due.
- `store`: one task's share of a state, and the manifest through which a commit publishes it.
- `aggregates`, `committed` and `bolts`: particular kinds of state.
"""
