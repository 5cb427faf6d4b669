# The peers of `./dev bench quantized` and `generate`. onnxruntime-genai's model builder needs a
# newer transformers than bench.yml has.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch-cpu
  - pip
  - pip:
      - onnx==1.22.0
      - onnx_ir
      - onnxruntime==1.26.0
      - transformers>=5
