"""The partial-rollout checkpoint protocol: declarations, messages, phases and marks."""
