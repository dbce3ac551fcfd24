"""Views of a run, from its output files: where it stands, its report, and how two runs compare."""
