"""Trident's exactly-once protocol. `coordinator` opens with the argument."""
