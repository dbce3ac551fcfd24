"""Finding and loading what users bring: rows, code and named workloads."""
