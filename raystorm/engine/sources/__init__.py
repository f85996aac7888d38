"""Reads spouts and sources on a thread of their own, ahead of the task that sends their rows."""
