"""Calls users' functions: collects what they emit, retries them, and notices when they hang."""
