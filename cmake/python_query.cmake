# Sets `variable` to what `code` prints in the environment that is being installed into. If the code
# fails that is empty, and `variable`_ERROR is the last line of its traceback.
function(python_query variable code)
  # pip isolates a build by these two variables alone: its Python is that of the environment.
  set(unhide "")
  if("$ENV{PYTHONPATH}" MATCHES "pip-build-env-")
    set(unhide "${CMAKE_COMMAND}" -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE)
  endif()
  execute_process(COMMAND ${unhide} "${Python_EXECUTABLE}" -c "${code}"
    OUTPUT_VARIABLE output OUTPUT_STRIP_TRAILING_WHITESPACE
    ERROR_VARIABLE errors ERROR_STRIP_TRAILING_WHITESPACE)
  string(REGEX REPLACE ".*\n" "" error "${errors}")
  set(${variable} "${output}" PARENT_SCOPE)
  set(${variable}_ERROR "${error}" PARENT_SCOPE)
endfunction()
