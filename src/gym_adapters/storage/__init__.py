"""The journal and the output files."""
