// Lets the backend's waits see Ctrl-C.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <csignal>

#include "backend/interrupts.hpp"

namespace fsdp {

// A program's own handler runs after the call, as with the stock backends: it may mean to go on, or
// use the group whose turn this thread holds. No Python code runs here, as that would run handlers.
inline bool keyboardInterruptIsPending() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return false;
  const pybind11::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return false;
  const auto signal = pybind11::module_::import("_signal");
  const bool raises = signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
  PyErr_SetInterrupt();
  return raises;
}

inline void watchForInterrupts() {
  interruptHooks() = {keyboardInterruptIsPending, [] {
                        const pybind11::gil_scoped_acquire gil;
                        if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
                      }};
}

}  // namespace fsdp
