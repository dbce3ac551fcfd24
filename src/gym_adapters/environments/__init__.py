"""Environments and their sessions: a class in this process, in a worker, or behind a server."""
