find_package(GTest REQUIRED)

add_library(fsdp_test_support STATIC
  support/heap_provider.cpp support/rank_call.cpp support/ranks.cpp support/reference.cpp
  support/scenario.cpp)
target_link_libraries(fsdp_test_support PUBLIC fsdp_coalescing GTest::gtest GTest::gtest_main)
set_target_properties(fsdp_test_support PROPERTIES UNITY_BUILD ON)

# One binary and one ctest entry. Its files compile as one, since parsing GoogleTest is the cost.
function(fsdp_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE fsdp_test_support)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(coalescing/cuda)
