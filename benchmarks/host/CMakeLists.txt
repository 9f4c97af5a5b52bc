set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

add_executable(host_benchmark contenders.cpp main.cpp world.cpp)
target_link_libraries(host_benchmark PRIVATE fsdp_coalescing MPI::MPI_CXX)
# The floor is a plain loop, which gets the widest vectors that this processor has.
set_source_files_properties(contenders.cpp PROPERTIES COMPILE_OPTIONS -march=native)
