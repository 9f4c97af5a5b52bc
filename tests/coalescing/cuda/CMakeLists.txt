add_library(fsdp_simulated_device STATIC simulated_device.cpp simulated_grid.cpp)
target_link_libraries(fsdp_simulated_device PUBLIC fsdp_coalescing)
set_target_properties(fsdp_simulated_device PROPERTIES UNITY_BUILD ${FSDP_UNITY_TESTS})

fsdp_add_test(cuda_executor_test
  device_rank.cpp layouts.cpp adoption_test.cpp
  copy_engine_form_test.cpp failure_test.cpp graph_test.cpp kernel_form_test.cpp memory_test.cpp
  network_test.cpp ordering_test.cpp setup_test.cpp tables_test.cpp)
target_link_libraries(cuda_executor_test PRIVATE fsdp_simulated_device)
# The longest starts first, so that the others run beside it.
set_tests_properties(cuda_executor_test PROPERTIES COST 100)
