# What a wheel is compiled against, in a folder of its own: the oldest Python whose stable ABI
# nanobind can use, and the oldest CUDA 13, so that the plug-in runs with any later one.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - cuda-version=13.0
  - cuda-cudart-dev
  - cuda-crt-dev_linux-64
  - cuda-nvrtc-dev
  - libcublas-dev
  - libcudnn-dev=9
without:  # These are loaded only at run time, and their headers do not need the gigabyte.
  - libcublas
  - libcudnn
