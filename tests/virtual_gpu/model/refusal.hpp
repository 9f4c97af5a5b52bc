// How a call fails. The numbers are CUDA's, on which its runtime and its driver agree.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace vgpu {

enum class Error : uint16_t {
  InvalidValue = 1,
  OutOfMemory = 2,
  NotInitialized = 3,
  InvalidConfiguration = 9,
  NoDevice = 100,
  InvalidDevice = 101,
  InvalidContext = 201,
  OperatingSystem = 304,
  InvalidHandle = 400,
  IllegalState = 401,
  NotFound = 500,
  NotReady = 600,
  AlreadyRegistered = 712,
  NotRegistered = 713,
  LaunchFailure = 719,
  NotPermitted = 800,
  NotSupported = 801,
  CaptureUnsupported = 900,
  CaptureInvalidated = 901,
  CaptureMerge = 902,
  CaptureUnmatched = 903,
  CaptureUnjoined = 904,
  CaptureIsolation = 905,
  CaptureImplicit = 906,
  CapturedEvent = 907,
  CaptureWrongThread = 908,
};

struct Refusal : std::runtime_error {
  Refusal(Error code, const std::string& rule) : std::runtime_error(rule), code(code) {}
  Error code;
};

inline void require(bool holds, const char* rule, Error code = Error::InvalidValue) {
  if (!holds) throw Refusal(code, rule);
}

}  // namespace vgpu
