"""What the servers do, apart from HTTP."""
