# What bench/copy_models.py needs. Another version of an exporter or a library writes other graphs,
# with other copies, so all are pinned.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - diffusers==0.44.0
      - onnx==1.23.1
      - onnx_ir==1.2.0
      - onnxruntime==1.30.0
      - onnxscript==0.7.2
      - pandas==3.1.2
      - scikit-learn==1.8.0  # skl2onnx imports estimators that 1.10 has dropped.
      - skl2onnx==1.20.0
      - timm==1.0.32
      - torch==2.11.0
      - torchvision==0.26.0
      - transformers==5.17.0
