# The peers of `./dev bench`, and what exports full-size models. bench/gpu.py needs a PyTorch with
# CUDA instead: see docs/performance.md.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch-cpu
  - torchvision
  - pip
  - pip:
      - onnx==1.22.0
      - onnxruntime==1.26.0
      - onnxscript
      - onnxslim==0.1.98
      - transformers<5
