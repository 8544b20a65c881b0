# The quick half of `make lint`, with the tools that `make install` put in .venv.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: hadolint, name: hadolint, entry: .venv/bin/hadolint, language: system, types: [dockerfile]}
      - id: imports
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^(finetune/|pyproject.toml)
        pass_filenames: false
