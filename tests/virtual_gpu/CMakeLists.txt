# The model of streams needs neither CUDA nor torch. The C++ tests' simulated device uses it too.
add_library(virtual_gpu_model OBJECT
  model/gpu.cpp model/graph.cpp model/grid.cpp model/memory_ops.cpp model/races.cpp
  model/stream.cpp)
target_include_directories(virtual_gpu_model PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(virtual_gpu_model PUBLIC Threads::Threads)
set_target_properties(virtual_gpu_model PROPERTIES CXX_VISIBILITY_PRESET default
  UNITY_BUILD ${FSDP_UNITY_TESTS})

if(NOT FSDP_VIRTUAL_GPU)
  return()
endif()
if(NOT FSDP_HAS_CUDA)
  message(FATAL_ERROR "The virtual GPUs need a CUDA build of torch, and nvcc for CUDA's headers.")
endif()
set(CMAKE_CXX_VISIBILITY_PRESET default)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
find_path(NCCL_INCLUDE_DIR nccl.h HINTS "${TORCH_ROOT}/../nvidia/nccl/include" REQUIRED)

# One preloaded library answers for the driver, the runtime, NVML and NCCL.
add_library(virtual_driver SHARED
  driver/allocations.cpp driver/batched_copies.cpp driver/collective.cpp driver/copies.cpp
  driver/counts.cpp driver/devices.cpp driver/kernels.cpp driver/lookup.cpp driver/memory.cpp driver/nvml.cpp
  driver/process.cpp driver/streams.cpp driver/virtual_memory.cpp
  nccl/collectives.cpp nccl/communicator.cpp nccl/group.cpp nccl/memory.cpp nccl/mesh.cpp
  nccl/reduction.cpp nccl/unsupported.cpp)
target_link_libraries(virtual_driver PRIVATE virtual_gpu_model ${CMAKE_DL_LIBS})
target_include_directories(virtual_driver PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(virtual_driver SYSTEM
  PUBLIC ${CUDAToolkit_INCLUDE_DIRS} PRIVATE "${NCCL_INCLUDE_DIR}" ${torch_includes})
set_target_properties(virtual_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
fsdp_compile_by_folder(virtual_driver)
# These declare CUDA's and NCCL's functions in their own way.
set_source_files_properties(driver/lookup.cpp nccl/unsupported.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)
add_custom_command(TARGET virtual_driver POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 libnvidia-ml.so.1
  WORKING_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")

add_library(virtual_aten SHARED aten/operators.cpp)
target_link_libraries(virtual_aten PRIVATE virtual_driver fsdp::torch
  "${TORCH_ROOT}/lib/libc10_cuda.so" "${TORCH_ROOT}/lib/libtorch_cuda.so")
