# What `./dev lint` adds to environment.yml.
channels:
  - conda-forge
dependencies:
  - clang-tools=22  # From 22 on, clang-tidy skips system headers and is four times as quick.
  - clang-22  # Without it, clang-tidy finds no stddef.h.
  - ruff=0.16
  - mypy=2
