"""Runs one rollout: the owner of the journal, the runner, and the programs that it runs."""
