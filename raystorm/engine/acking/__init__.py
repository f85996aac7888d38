"""Storm's at-least-once protocol: tuple trees, and the spouts and bolts that they track."""
