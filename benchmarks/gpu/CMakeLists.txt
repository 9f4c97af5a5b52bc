Python_add_library(local_ranks MODULE local_ranks.cpp)
target_link_libraries(local_ranks PRIVATE fsdp_coalescing)
target_include_directories(local_ranks SYSTEM PRIVATE ${torch_includes})  # for pybind11 alone
target_link_options(local_ranks PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS local_ranks DESTINATION .)
