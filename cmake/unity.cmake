# Compiles the C++ files of each of a target's folders as one. Headers, PyTorch's above all, cost far
# more than our own code, so this spares the compiler and clang-tidy most of their time.
function(fsdp_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${FSDP_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${name}")
  endforeach()
endfunction()
