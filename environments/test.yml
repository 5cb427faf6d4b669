# What `./dev test` adds to environment.yml and python.yml.
channels:
  - conda-forge
dependencies:
  - gtest=1.18
  - onnx=1.22  # The last release that ships the operator cases.
  - onnxruntime=1.26.0=*cpu
  - onnx-ir  # These two are for ONNX Runtime's quantisers.
  - sympy
