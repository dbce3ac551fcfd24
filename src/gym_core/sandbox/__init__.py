"""What a sandbox saves, what its commands report, and how Harbor's tasks are read."""
