# What `./dev test` adds so that the kernels are compiled for AMD: hipRTC, and a reader of its code.
channels:
  - conda-forge
dependencies:
  - hip-runtime-amd=6.3.3
  - llvm-tools-19
