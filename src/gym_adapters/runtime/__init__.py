"""Environments, agents and the loop that runs them."""
