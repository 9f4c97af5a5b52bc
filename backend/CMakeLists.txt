add_library(fsdp_c10d STATIC
  all_to_all.cpp allocator.cpp attending.cpp checks.cpp coalescing_block.cpp comparison.cpp
  delegated.cpp delegation.cpp engine.cpp exchange.cpp gloo_connections.cpp gloo_guard.cpp gloo_transfer.cpp
  gloo_tree.cpp group.cpp host_engine.cpp host_queue.cpp
  input_copier.cpp interrupts.cpp lifetime.cpp lowering.cpp
  opening.cpp patient_store.cpp process_group.cpp request.cpp
  self_test.cpp split_check.cpp stock_path.cpp stock_sizes.cpp turn.cpp verification.cpp versions.cpp
  cuda/across_nodes.cpp cuda/call_check.cpp cuda/engine.cpp cuda/nccl_rail.cpp
  cuda/self_tests.cpp cuda/stream_queue.cpp)
target_link_libraries(fsdp_c10d PUBLIC fsdp_coalescing fsdp::torch)
target_compile_options(fsdp_c10d PUBLIC -Wno-missing-field-initializers)
if(NOT FSDP_UNITY)
  target_precompile_headers(fsdp_c10d PRIVATE torch.hpp)
endif()
add_subdirectory(activations)
add_subdirectory(tracing)

if(FSDP_HAS_CUDA)
  target_sources(fsdp_c10d PRIVATE cuda/caching_allocator.cpp cuda/gpu.cpp)
  target_link_libraries(fsdp_c10d PUBLIC "${TORCH_ROOT}/lib/libc10_cuda.so")
else()
  target_sources(fsdp_c10d PRIVATE cuda/absent.cpp)
endif()
fsdp_compile_by_folder(fsdp_c10d)
