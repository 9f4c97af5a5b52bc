# The installed torch as the target fsdp::torch. Its own CMake package is not used, because with a
# CUDA build of torch that demands a CUDA toolkit even for a host-only build.
python_query(torch_facts "
import torch
print(torch.__path__[0], torch.__version__, torch.version.cuda or '', sep=';')")
if(NOT torch_facts)
  message(FATAL_ERROR "torch cannot be imported by ${Python_EXECUTABLE}. Install torch first, "
    "then this package with `pip install --no-build-isolation`.")
endif()
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_VERSION)
list(GET torch_facts 2 TORCH_CUDA_VERSION)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torch 2.11 or later is needed, but ${TORCH_VERSION} is installed.")
endif()
message(STATUS "fsdp-backend: torch ${TORCH_VERSION}")

# Conda keeps the headers outside the package.
python_query(torch_includes "
import os
from torch.utils.cpp_extension import include_paths
print(*filter(os.path.isdir, include_paths()), sep=';')")

add_library(fsdp::torch INTERFACE IMPORTED)
target_include_directories(fsdp::torch INTERFACE ${torch_includes})
target_compile_definitions(fsdp::torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(fsdp::torch INTERFACE
  "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so")
