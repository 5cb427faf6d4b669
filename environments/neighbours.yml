# What the wheel must get along with in one process, for `./dev examples`. PyTorch brings conda's
# own Abseil, protobuf and libstdc++, under the very names that ours were built with.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu
  - pip
  - pip:
      - onnx
      - onnxruntime
      - ray[data]>=2.50
