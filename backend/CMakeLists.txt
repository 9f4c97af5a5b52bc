add_library(fsdp_c10d STATIC
  allocator.cpp checks.cpp coalescing_block.cpp comparison.cpp delegated.cpp engine.cpp group.cpp
  host_engine.cpp host_queue.cpp lifetime.cpp lowering.cpp process_group.cpp request.cpp
  self_test.cpp stock_path.cpp stock_sizes.cpp verification.cpp cuda/engine.cpp cuda/stream_queue.cpp)
target_sources(fsdp_c10d PRIVATE all_to_all.cpp exchange.cpp opening.cpp split_check.cpp)
target_sources(fsdp_c10d PRIVATE cuda/across_nodes.cpp cuda/nccl_rail.cpp)
target_sources(fsdp_c10d PRIVATE attending.cpp gloo_guard.cpp gloo_tree.cpp interrupts.cpp turn.cpp)
target_link_libraries(fsdp_c10d PUBLIC fsdp_coalescing fsdp::torch)
target_compile_options(fsdp_c10d PUBLIC -Wno-missing-field-initializers)
# Parsing PyTorch's headers takes far longer than compiling any of these files.
target_precompile_headers(fsdp_c10d PRIVATE torch.hpp)
add_subdirectory(activations)
add_subdirectory(tracing)

if(FSDP_HAS_CUDA)
  target_sources(fsdp_c10d PRIVATE cuda/gpu.cpp)
  target_link_libraries(fsdp_c10d PUBLIC "${TORCH_ROOT}/lib/libc10_cuda.so")
else()
  target_sources(fsdp_c10d PRIVATE cuda/absent.cpp)
endif()
