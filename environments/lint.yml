# What `./dev lint` adds to environment.yml. Without clang-21, clang-tidy finds no stddef.h.
channels:
  - conda-forge
dependencies:
  - clang-tools=21
  - clang-21
  - ruff
  - mypy
