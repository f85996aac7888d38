"""Time in Trident: watermarks, windows, joins across transactions, and keyed functions."""
