# What every library and program of the project has in common.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
set(CMAKE_OPTIMIZE_DEPENDENCIES ON)

if(ONNXOPT_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer -DNDEBUG")
  add_compile_options(-fsanitize=${ONNXOPT_SANITIZE} -fno-sanitize-recover=all)
  # With these, GCC cannot compare a function's address in a constant expression, as Abseil does.
  add_compile_options(
    "$<$<CXX_COMPILER_ID:GNU>:-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute>")
  # Keeps Abseil's containers laid out as in its uninstrumented libraries. Those cannot unpoison a
  # slot, so a small table that is cleared and filled again gives a false use-after-poison.
  add_compile_definitions(NDEBUG_SANITIZER)
  add_link_options(-fsanitize=${ONNXOPT_SANITIZE})
endif()

# Sets `variable` to those of the named targets that exist.
function(onnxopt_existing variable)
  set(found "")
  foreach(target IN LISTS ARGN)
    if(TARGET ${target})
      list(APPEND found ${target})
    endif()
  endforeach()
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# Sets `variable` to the .cc files under the current folder whose relative paths do not match the
# optional regular expression.
function(onnxopt_glob variable)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
  if(ARGN)
    list(FILTER found EXCLUDE REGEX ${ARGN})
  endif()
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

function(_onnxopt_flags target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${target} PRIVATE
    -fPIC -fno-semantic-interposition -fvisibility-inlines-hidden
    -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=
    -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare
    # GCC sees reads of uninitialised memory in every std::optional and InlinedVector.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-array-bounds -Wno-stringop-overflow
      -Wno-stringop-overread -Wno-restrict -Wno-dangling-reference -Wno-free-nonheap-object>
    $<$<BOOL:${ONNXOPT_WERROR}>:-Werror>)
  # One set of flags for libraries and programs lets them share a precompiled header.
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
  target_link_libraries(${target} PRIVATE
    absl::flat_hash_map absl::flat_hash_set absl::inlined_vector absl::span absl::status
    absl::statusor absl::str_format absl::strings)
endfunction()

# Precompiles the #include lines of a header in this folder. Naming the headers themselves keeps
# the source tree's path out of the result, so that ccache serves other checkouts.
function(_onnxopt_precompile target header)
  file(STRINGS ${PROJECT_SOURCE_DIR}/cmake/${header} lines REGEX "^#include <")
  list(TRANSFORM lines REPLACE "^#include " "")
  target_precompile_headers(${target} PRIVATE ${lines})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
    ${PROJECT_SOURCE_DIR}/cmake/${header})
endfunction()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/empty.cc CONTENT "")

# Most of a file's time goes into templates that its neighbours instantiate too, so the files of a
# folder are compiled in batches. Names in their anonymous namespaces must not clash.
function(_onnxopt_batch target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_filename_component(folder ${source} ABSOLUTE)
    get_filename_component(folder ${folder} DIRECTORY)
    file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${folder})
    string(MAKE_C_IDENTIFIER "${folder}" folder)
    list(LENGTH seen_${folder} count)
    list(APPEND seen_${folder} ${source})
    math(EXPR batch "${count} / 9")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}_${batch})
  endforeach()
endfunction()

# onnxopt_target(target [PCH header.h | PCH_FROM target | NO_PCH])
function(onnxopt_target target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_PCH" "PCH;PCH_FROM" "")
  _onnxopt_flags(${target})
  if(ONNXOPT_UNITY AND NOT CMAKE_BUILD_TYPE STREQUAL "Debug")
    _onnxopt_batch(${target})
  endif()
  if(NOT TARGET onnxopt_pch)
    add_library(onnxopt_pch OBJECT ${PROJECT_BINARY_DIR}/generated/empty.cc)
    _onnxopt_flags(onnxopt_pch)
    _onnxopt_precompile(onnxopt_pch pch.h)
  endif()
  if(arg_PCH)
    _onnxopt_precompile(${target} ${arg_PCH})
  elseif(arg_PCH_FROM)
    target_precompile_headers(${target} REUSE_FROM ${arg_PCH_FROM})
  elseif(NOT arg_NO_PCH)
    target_precompile_headers(${target} REUSE_FROM onnxopt_pch)
  endif()
endfunction()

# Tells whoever links `library` where its private `dependency` is, in the build tree and in the
# archive. A linker with a sysroot, such as conda's, does not follow the library's own run path.
function(onnxopt_reveal library dependency)
  get_target_property(file ${dependency} LOCATION)
  cmake_path(GET file PARENT_PATH folder)
  target_link_options(${library} INTERFACE
    "LINKER:-rpath-link,$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/lib/onnxopt:>${folder}")
endfunction()

# A shared library onnxopt_`name`, known to users as onnxopt::`name`.
function(onnxopt_library name)
  add_library(onnxopt_${name} SHARED ${ARGN})
  add_library(onnxopt::${name} ALIAS onnxopt_${name})
  onnxopt_target(onnxopt_${name})
  set_target_properties(onnxopt_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(onnxopt_${name} PUBLIC cxx_std_20)
  target_include_directories(onnxopt_${name} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
endfunction()
