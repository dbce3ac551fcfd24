"""The partial-rollout checkpoint protocol: participants, the controller, and their messages and files."""
