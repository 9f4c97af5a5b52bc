# Sets FSDP_HAS_CUDA, and enables the language if so.
set(FSDP_HAS_CUDA OFF)
if(NOT FSDP_CUDA OR NOT FSDP_PYTHON)
  return()
endif()
if(NOT TORCH_CUDA_VERSION)
  message(STATUS "fsdp-backend: host only, as torch has no CUDA")
  return()
endif()

if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
else()
  # Where torch's own extensions look, and in their order.
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin
    NO_CACHE)
  if(NOT nvcc)
    message(WARNING "fsdp-backend: host only, as there is no nvcc. CUDA tensors will go to NCCL.")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()

# torch has loaded the shared runtime by the time that it imports us, so both use that one copy.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
string(REGEX MATCH "^[0-9]+" torch_cuda_major "${TORCH_CUDA_VERSION}")
if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)")
  set(fault "does not run")
elseif(CMAKE_MATCH_1 VERSION_LESS 12.8)
  set(fault "is of CUDA ${CMAKE_MATCH_1}")
elseif(NOT CMAKE_MATCH_2 EQUAL torch_cuda_major)
  # Code from this nvcc cannot use torch's runtime, so it brings its own.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  message(WARNING "fsdp-backend: torch is for CUDA ${TORCH_CUDA_VERSION}, but ${nvcc} is of CUDA "
    "${CMAKE_MATCH_1}. That is untested, and may need a newer driver. CUDACXX names another nvcc.")
endif()
if(DEFINED fault)
  message(FATAL_ERROR "fsdp-backend needs nvcc 12.8 or later, "
    "but ${nvcc} ${fault}. Name another, and install again:\n"
    "  export CUDACXX=/path/to/nvcc\n"
    "Or build for the host only, so that CUDA tensors go to NCCL:\n"
    "  export CMAKE_ARGS=-DFSDP_CUDA=OFF")
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(FSDP_HAS_CUDA ON)
message(STATUS "fsdp-backend: CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
