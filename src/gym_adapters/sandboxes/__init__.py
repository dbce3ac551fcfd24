"""Sandboxes: commands that run confined, on files that are saved with each step."""
