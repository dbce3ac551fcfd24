"""Users' code in other processes."""
