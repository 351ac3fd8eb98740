# The checks of `make lint`, each run only when its files change. The tools are those that
# `make lint` installs into .venv, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(services|tunix_common|protos)/.*\.pyi?$|^pyproject\.toml$
        pass_filenames: false
      - id: imports
        name: import contracts
        entry: .venv/bin/lint-imports
        language: system
        files: ^(services|tunix_common)/.*\.py$|^pyproject\.toml$
        pass_filenames: false
      - id: buf-lint
        name: buf lint
        entry: .venv/bin/buf lint protos
        language: system
        files: ^protos/
        pass_filenames: false
      - id: buf-breaking
        name: buf breaking
        entry: make --silent breaking
        language: system
        files: ^protos/
        pass_filenames: false
      - id: generated-protos
        name: generated protos are current
        entry: .venv/bin/python protos/generate.py --check
        language: system
        files: ^(tunix_common/)?protos/
        pass_filenames: false
      - id: generated-docs
        name: generated docs are current
        entry: .venv/bin/python docs/generate.py --check
        language: system
        files: ^(docs|tunix_common/config|services/tunix_console)/
        pass_filenames: false
