# The CUDA executor is in every build, since it also runs on a simulated device.
add_library(fsdp_coalescing STATIC
  all_gather.cpp all_reduce.cpp all_to_all.cpp channel.cpp description.cpp offer.cpp plan.cpp
  reduce_scatter.cpp schedule.cpp splits.cpp
  cuda/channel.cpp cuda/copy_engines.cpp cuda/graphs.cpp cuda/parts.cpp cuda/staging.cpp
  cuda/tables.cpp cuda/watchdog.cpp cuda/forms.cpp
  health/attendance.cpp health/health.cpp health/inquiry.cpp health/roll_call.cpp
  host/channel.cpp host/mover.cpp host/reduce.cpp host/reduce_avx2.cpp host/reduce_avx512.cpp
  network/device_network.cpp network/host_network.cpp network/legs.cpp network/rail.cpp
  network/rail_sum.cpp)
target_link_libraries(fsdp_coalescing PUBLIC fsdp_symm_mem)

if(FSDP_HAS_CUDA)
  target_sources(fsdp_coalescing PRIVATE cuda/gpu_device.cpp cuda/launch.cu network/rounding.cu)
  target_compile_options(fsdp_coalescing PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
endif()
fsdp_compile_by_folder(fsdp_coalescing)
