cmake_minimum_required(VERSION 3.25)
project(torchops LANGUAGES CXX)

option(TORCHOPS_WITH_CUDA "Build the CUDA kernels" OFF)
option(TORCHOPS_UNITY "Compile the operators in batches, which share torch's templates" OFF)
set(TORCHOPS_SUM_BITS "" CACHE STRING "32 or 64 sums in that float on every GPU; else it depends")
set(TORCH_ROOT "" CACHE PATH "The folder of the torch package that will import the extension")

set(oldest_GNU 11)
set(oldest_Clang 16)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR "torchops needs g++ ${oldest_GNU} or clang ${oldest_Clang} or later, but "
    "${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. "
    "Set CXX to a newer compiler.")
endif()

if(NOT EXISTS "${TORCH_ROOT}/version.py")
  message(FATAL_ERROR "Set TORCH_ROOT to the folder of the torch package, or run `./dev build`.")
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

include_directories(csrc)
# As a flag, because CMake before 3.25.2 does not know that nvcc has C++20.
add_compile_options(-std=c++20)
# A fused multiply-add rounds differently from its two steps, so contraction would change bits.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")

# The .cpp files of csrc/cuda are planners, which need no nvcc and are tested without a GPU.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*.cpp csrc/cuda/*.cpp)
add_library(torchops_host OBJECT ${kernel_sources})
target_compile_options(torchops_host PRIVATE -O3 -fno-math-errno -fno-trapping-math)

file(GLOB_RECURSE ops_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${ops_sources})
target_compile_options(_C PRIVATE -O2)
target_compile_definitions(_C PRIVATE NDEBUG TORCHOPS_WITH_CUDA=$<BOOL:${TORCHOPS_WITH_CUDA}>)
target_include_directories(_C SYSTEM PRIVATE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
# functorch's headers include a JSON library that torch does not ship. Only this file needs them.
set_source_files_properties(csrc/ops/compat/vmap.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/csrc/ops/compat/stand_ins
  SKIP_UNITY_BUILD_INCLUSION ON)
target_precompile_headers(_C PRIVATE
  <ATen/ATen.h> <ATen/ExpandUtils.h> <torch/csrc/autograd/VariableTypeUtils.h>
  <torch/csrc/autograd/functions/utils.h> <torch/library.h>)
set_target_properties(_C PROPERTIES UNITY_BUILD ${TORCHOPS_UNITY} UNITY_BUILD_BATCH_SIZE 14)
if(TORCHOPS_UNITY AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Once it is inlined, GCC takes c10::SmallVector's empty buffer for an uninitialized read.
  target_compile_options(_C PRIVATE -Wno-maybe-uninitialized)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
  # From 18, clang names some templates differently from the g++ that built torch.
  target_compile_options(_C PRIVATE -fclang-abi-compat=17)
endif()
target_link_directories(_C PRIVATE ${TORCH_ROOT}/lib)
target_link_libraries(_C PRIVATE torchops_host c10 torch_cpu torch_python ${CMAKE_DL_LIBS})
# `import torch` comes first and loads its libraries, wherever they are installed.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

if(TORCHOPS_WITH_CUDA)
  enable_language(CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_library(torchops_cuda OBJECT ${cuda_sources})
  set_target_properties(torchops_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(torchops_cuda PRIVATE -O2 --fmad=false --expt-relaxed-constexpr
    -Xfatbin=-compress-all)
  if(TORCHOPS_SUM_BITS)
    target_compile_definitions(torchops_cuda PRIVATE TORCHOPS_SUM_BITS=${TORCHOPS_SUM_BITS})
  endif()
  target_include_directories(_C SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(_C PRIVATE torchops_cuda c10_cuda torch_cuda)
endif()

# torchops/_extension.py reads this record before it loads the extension.
file(STRINGS "${TORCH_ROOT}/version.py" torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")
file(CONFIGURE OUTPUT record.json CONTENT [[
{"torch": "@torch_version@", "cuda": "@CMAKE_CUDA_COMPILER_VERSION@", "sum_bits": "@TORCHOPS_SUM_BITS@",
 "architectures": "@CMAKE_CUDA_ARCHITECTURES@", "warning": "@TORCHOPS_WARNING@"}
]])
add_custom_command(TARGET _C POST_BUILD VERBATIM
  COMMAND ${CMAKE_COMMAND} -E copy record.json $<TARGET_FILE:_C>.json)
