add_library(fsdp_symm_mem STATIC
  board.cpp descriptor_exchange.cpp errand.cpp fork.cpp fork_snapshot.cpp
  host_provider.cpp host_signal.cpp late_window.cpp
  memfd_provider.cpp node.cpp peer_mappings.cpp peer_pools.cpp pool.cpp pool_windows.cpp
  process.cpp rendezvous.cpp scratch_directory.cpp symmetric_window.cpp ucx_guard.cpp
  cuda/vmm_provider.cpp)
target_include_directories(fsdp_symm_mem PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(fsdp_symm_mem PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(FSDP_HAS_UCX)
  target_sources(fsdp_symm_mem PRIVATE
    ucx/library.cpp ucx/messenger.cpp ucx/provider.cpp ucx/worker.cpp)
  target_include_directories(fsdp_symm_mem SYSTEM PRIVATE "${UCX_INCLUDE_DIR}")
else()
  target_sources(fsdp_symm_mem PRIVATE ucx/absent.cpp)
endif()

if(FSDP_HAS_CUDA)
  target_sources(fsdp_symm_mem PRIVATE
    cuda/driver.cpp cuda/gpu_memory.cpp cuda/nvlinks.cpp cuda/peer_access.cpp)
  target_include_directories(fsdp_symm_mem SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
endif()
fsdp_compile_by_folder(fsdp_symm_mem)
