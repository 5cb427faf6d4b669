# ONNX Runtime's headers, for the plug-in provider, in a folder of their own. A plug-in runs in the
# release whose headers it was compiled with, and in all later ones.
channels:
  - conda-forge
dependencies:
  - onnxruntime-cpp=1.24.2=*cpu
without:  # Nothing of it is linked or run.
  - libgcc
  - libgomp
  - libstdcxx
