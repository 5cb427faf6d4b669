# What building needs. `./dev` installs it into .env/, and adds the files of environments/ as the
# other commands need them.
name: onnx-opt
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=14
  - cmake=4
  - ninja
  - ccache
  - libonnx=1.22
  - libprotobuf=7.35
  - libabseil=20260526
  - zlib
  - re2
  - libutf8proc=2
  - libiconv
  - miniz=3
  - onednn=3.13.*=omp*
  - cli11=2.7
  - nlohmann_json=3
