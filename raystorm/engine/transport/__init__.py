"""Carries batches between tasks: numbered links, routing, queues and credit."""
