cmake_minimum_required(VERSION 3.26)

include(CheckLanguage)
project(onnx_ext LANGUAGES NONE)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "onnx-ext needs a C++20 compiler: install g++ 12 or newer, or set CXX")
endif()
enable_language(CXX)

option(ONNX_EXT_WERROR "Treat warnings as errors" OFF)
option(ONNX_EXT_SANITIZE "For tests: AddressSanitizer, UBSan, and CUDA emulated on the CPU" OFF)
option(ONNX_EXT_RUNNER "For tests: a program that runs kernels, in place of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter)
include(cmake/Headers.cmake)

include_directories(ops ${PROJECT_BINARY_DIR}/generated)
include_directories(SYSTEM ${ONNXRUNTIME_INCLUDE_DIR} ${HIGHWAY_INCLUDE_DIR})
add_compile_definitions(HWY_HEADER_ONLY HWY_COMPILE_ONLY_STATIC HWY_DISABLE_ATTR HWY_DISABLE_PCLMUL_AES)
set(cxx_flags -Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-strict-aliasing)
if(ONNX_EXT_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
if(ONNX_EXT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND cxx_flags ${sanitizers} -Og -fno-inline -g1)
  add_link_options(${sanitizers})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
if(NOT APPLE)
  string(APPEND CMAKE_SHARED_LINKER_FLAGS " -Wl,--version-script=\"${PROJECT_SOURCE_DIR}/cmake/exports.map\"")
  set(CMAKE_MODULE_LINKER_FLAGS ${CMAKE_SHARED_LINKER_FLAGS})
endif()

# An operator is a folder of ops/ with an op.h.
file(GLOB declarations CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/ops ops/*/op.h)
list(TRANSFORM declarations REPLACE "/op.h" "" OUTPUT_VARIABLE folders)
list(TRANSFORM folders REPLACE ".+" "ops/\\0/cpu.cc" OUTPUT_VARIABLE cpu_sources)

add_library(onnx_ext SHARED ops/core/library.cc ops/core/targets.cc ops/hosts/onnxruntime.cc)

# The kernels are in a namespace for each target, but an inline function that they share (from the
# standard library, say) is compiled for each and kept once. The linker keeps the first copy, so
# the targets are linked oldest first: no caller gets code that is newer than its own.
function(add_simd_target name)
  add_library(${name} OBJECT ${cpu_sources})
  target_compile_definitions(${name} PRIVATE ONNX_EXT_BACKEND=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(onnx_ext PRIVATE $<TARGET_OBJECTS:${name}>)
  add_dependencies(onnx_ext ${name})
endfunction()

add_simd_target(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
  add_simd_target(avx2 ${avx2_flags} -mtune=skylake)
  add_simd_target(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mtune=skylake
                  -mprefer-vector-width=512)
  target_compile_definitions(onnx_ext PRIVATE ONNX_EXT_HAS_AVX)
endif()

include(cmake/Cuda.cmake)

list(TRANSFORM declarations REPLACE ".+" "#include \"\\0\"" OUTPUT_VARIABLE OPERATOR_INCLUDES)
list(JOIN OPERATOR_INCLUDES "\n" OPERATOR_INCLUDES)
list(TRANSFORM folders APPEND "::Operators" OUTPUT_VARIABLE OPERATOR_LISTS)
list(JOIN OPERATOR_LISTS ", " OPERATOR_LISTS)
configure_file(cmake/operators.h.in generated/operators.h @ONLY)

if(ONNX_EXT_RUNNER)
  add_executable(runner tests/foreign/runner.cc)
  target_link_libraries(runner PRIVATE onnx_ext)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS ops/hosts/python.cc)
target_link_libraries(_native PRIVATE onnx_ext)
target_compile_definitions(_native PRIVATE ONNX_EXT_LIBRARY_NAME="$<TARGET_FILE_NAME:onnx_ext>")
set_target_properties(_native PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)

install(TARGETS onnx_ext _native LIBRARY DESTINATION onnx_ext)
