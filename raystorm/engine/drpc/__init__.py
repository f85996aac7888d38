"""Distributed RPC: calls from outside that a topology answers."""
