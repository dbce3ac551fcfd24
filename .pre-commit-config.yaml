repos:
  - repo: local
    hooks:
      - id: check
        name: ruff, mypy and import-linter
        entry: make check
        language: system
        pass_filenames: false
        types_or: [python, toml]
