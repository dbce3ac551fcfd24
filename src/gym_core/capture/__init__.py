"""Exact tokens: calls, their lineage, training rows and the stores that hold them."""
