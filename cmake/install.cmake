# `cmake --install` and the CMake package. distribution/bundle.py makes an archive of them.
include(CMakePackageConfigHelpers)

set(package_folder lib/cmake/onnxopt)
# The archive keeps other projects' libraries in lib/onnxopt, apart from a user's own copies.
set_target_properties(${ONNXOPT_LIBRARIES} ${ONNXOPT_PLUGINS} PROPERTIES
  INSTALL_RPATH "$ORIGIN;$ORIGIN/onnxopt" INSTALL_RPATH_USE_LINK_PATH ON)
# An archive may be unpacked where the toolkit is in its usual place and unknown to the loader.
if(TARGET onnxopt_hip_nvidia)
  set_property(TARGET onnxopt_hip_nvidia APPEND PROPERTY INSTALL_RPATH /usr/local/cuda/lib64)
endif()
set_target_properties(${ONNXOPT_PROGRAMS} PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../lib/onnxopt" INSTALL_RPATH_USE_LINK_PATH ON)
# The build tree has the same layout. Otherwise CMake pads its run paths with empty entries, each of
# which stands for the working directory.
set_target_properties(${ONNXOPT_LIBRARIES} ${ONNXOPT_PLUGINS} ${ONNXOPT_PROGRAMS} PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS ${ONNXOPT_LIBRARIES} ${ONNXOPT_PROGRAMS} EXPORT onnxopt
  RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
if(ONNXOPT_PLUGINS)
  install(TARGETS ${ONNXOPT_PLUGINS} LIBRARY DESTINATION lib)
endif()
install(DIRECTORY include/onnxopt DESTINATION include)
install(DIRECTORY docs DESTINATION share/doc/onnx-opt)
install(FILES README.md LICENSE DESTINATION share/doc/onnx-opt)

install(EXPORT onnxopt NAMESPACE onnxopt:: DESTINATION ${package_folder} FILE onnxopt-targets.cmake)
configure_file(cmake/onnxopt-config.cmake.in onnxopt-config.cmake @ONLY)
write_basic_package_version_file(onnxopt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/golden.cmake ${PROJECT_BINARY_DIR}/onnxopt-config.cmake
  ${PROJECT_BINARY_DIR}/onnxopt-config-version.cmake DESTINATION ${package_folder})
