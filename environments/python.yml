# What the Python package and `./dev package` add to environment.yml.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - nanobind=2.12
  - patchelf>=0.18
