"""Rollouts: their journal, the recovery rule, groups and results."""
