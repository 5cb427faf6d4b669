# The package onnxopt. The build tree has it in python/, with links to its Python files.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(miniz CONFIG REQUIRED)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import nanobind; print(nanobind.__path__[0])"
  OUTPUT_VARIABLE nanobind OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(package ${CMAKE_CURRENT_BINARY_DIR}/onnxopt)
file(GLOB sources CONFIGURE_DEPENDS native/*.cc)

# A module for the Python whose headers are in `headers`. nanobind's own CMake function knows only
# one Python a build, and a wheel has two.
function(onnxopt_module target headers suffix)
  add_library(${target}_nanobind OBJECT ${nanobind}/src/nb_combined.cpp)
  target_include_directories(${target}_nanobind SYSTEM
    PUBLIC ${headers} ${nanobind}/include PRIVATE ${nanobind}/ext/robin_map/include)
  target_compile_options(${target}_nanobind
    PUBLIC -fvisibility=hidden PRIVATE -fPIC -fno-strict-aliasing)
  target_compile_definitions(${target}_nanobind PUBLIC NB_DOMAIN=onnxopt ${ARGN})

  add_library(${target} MODULE ${sources})
  onnxopt_target(${target} NO_PCH)
  target_compile_options(${target} PRIVATE -O1 -Wno-attributes)
  target_compile_definitions(${target} PRIVATE ONNXOPT_VERSION="${PROJECT_VERSION}")
  target_link_libraries(${target} PRIVATE ${target}_nanobind onnx-run-code onnx-golden-code
    onnxopt::driver onnxopt::runtime miniz::miniz)
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME _native SUFFIX ${suffix} LIBRARY_OUTPUT_DIRECTORY ${package}
    INSTALL_RPATH "$ORIGIN/../../lib" INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
endfunction()

onnxopt_module(onnxopt_python "${Python_INCLUDE_DIRS}" .${Python_SOABI}.so)
add_custom_target(python-package ALL DEPENDS onnxopt_python ${ONNXOPT_PLUGINS})

set(ONNXOPT_STABLE_ABI_HEADERS "" CACHE PATH
  "Python 3.12's headers, for a second module that serves it and all later releases")
if(ONNXOPT_STABLE_ABI_HEADERS)
  onnxopt_module(onnxopt_python_abi3 ${ONNXOPT_STABLE_ABI_HEADERS} .abi3.so
    Py_LIMITED_API=0x030C0000)
  add_dependencies(python-package onnxopt_python_abi3)
endif()

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/onnxopt
  onnxopt/*.py onnxopt/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(file IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/onnxopt/${file} ${package}/${file} SYMBOLIC)
endforeach()

# A sanitized module loads only into a Python that was started with the sanitizer's runtime.
if(NOT ONNXOPT_SANITIZE)
  add_custom_command(TARGET onnxopt_python POST_BUILD
    COMMAND ${Python_EXECUTABLE} -B -m nanobind.stubgen --quiet -m onnxopt._native
      -i ${CMAKE_CURRENT_BINARY_DIR} -o ${package}/_native.pyi)
endif()

install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [[${Python_EXECUTABLE}]] -B
  [[${PROJECT_SOURCE_DIR}/distribution/bundle.py]] wheel [[${PROJECT_BINARY_DIR}]]
  \"\${CMAKE_INSTALL_PREFIX}/onnxopt\")" COMPONENT wheel EXCLUDE_FROM_ALL)
