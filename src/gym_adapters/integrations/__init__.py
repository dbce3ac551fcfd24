"""Other programs' ways in. Each module imports its peer only when it is used."""
