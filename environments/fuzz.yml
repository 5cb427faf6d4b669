# What `./dev fuzz` adds to environment.yml.
channels:
  - conda-forge
dependencies:
  - clangxx=22
  - compiler-rt=22
  - llvm-tools=22
