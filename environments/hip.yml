# The HIP runtime and hipRTC, without headers. `./dev test` adds it on a machine that has Debian's
# libamdhip64-dev and no ROCm, so that the AMD plug-in is built and its kernels are compiled. A
# plug-in meant for use must take headers and libraries from one ROCm install.
channels:
  - conda-forge
dependencies:
  - hip-runtime-amd=6.3.3
