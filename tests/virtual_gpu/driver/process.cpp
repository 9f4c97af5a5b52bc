#include "tests/virtual_gpu/driver/process.hpp"

#include <cstring>
#include <sstream>
#include <utility>

namespace vgpu {
namespace {

std::atomic<pid_t> startedIn{0};
thread_local bool inDriverCall = false;
thread_local bool inHostFunction = false;
thread_local cudaError_t lastError = cudaSuccess;
// Of this thread's latest refusal, for the text of its code.
thread_local int refusedCode = 0;
thread_local std::array<char, 2048> refusedRule;
thread_local std::array<char, 64> refusedOnce;
// The names of this thread's calls, while vgpuBeginCalls() is in force.
thread_local std::string* callNames = nullptr;

std::vector<std::string> listIn(const char* text) {
  std::istringstream stream(text);
  std::vector<std::string> items;
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

// "CUresult cuMemAlloc_v2(CUdeviceptr*, size_t)" gives "cuMemAlloc".
std::string_view nameOf(const std::source_location& caller) {
  std::string_view name = caller.function_name();
  name = name.substr(0, name.find('('));
  name.remove_prefix(name.rfind(' ') + 1);
  return name.substr(0, name.rfind("_v"));
}

int call(const Body& body, const std::source_location& caller, bool ofDriver) {
  const bool outer = std::exchange(inDriverCall, ofDriver);
  int code = 0;
  try {
    require(!inHostFunction, "a host function may not call CUDA", Error::NotPermitted);
    Process& process = Process::get();
    ++process.driverCalls;
    if (callNames != nullptr) callNames->append(nameOf(caller)).push_back(' ');
    for (const std::string& name : process.refused) {
      require(name != nameOf(caller), "VGPU_REFUSE names it", Error::NotSupported);
    }
    if (refusedOnce[0] != 0 && nameOf(caller) == refusedOnce.data()) {
      refusedOnce = {};
      throw Refusal(Error::NotSupported, "refuse_once() names it");
    }
    body();
  } catch (const Refusal& refusal) {
    code = refusedCode = static_cast<int>(refusal.code);
    snprintf(refusedRule.data(), refusedRule.size(), "%s", refusal.what());
  }
  inDriverCall = outer;
  return code;
}

// Programs look for these words of CUDA's.
const char* wordsFor(int code) {
  switch (code) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorLaunchFailure:
      return "unspecified launch failure";
    case cudaErrorNotSupported:
      return "operation not supported";
    default:
      return "refused by the virtual GPU";
  }
}

const char* textOf(int code) {
  if (code == 0 || code != refusedCode) return wordsFor(code);
  thread_local std::array<char, 2200> text;
  snprintf(text.data(), text.size(), "%s (%d): %s", wordsFor(code), code, refusedRule.data());
  return text.data();
}

}  // namespace

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text != nullptr && *text != 0 ? std::stol(text) : otherwise;
}

int installedGpus() {
  return static_cast<int>(setting("VGPU_COUNT", 8));
}

std::vector<int> visibleGpus() {
  std::vector<int> indices;
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  for (int index = 0; visible == nullptr && index < installedGpus(); ++index) {
    indices.push_back(index);
  }
  // The list ends at the first entry that names no GPU.
  for (const std::string& item : listIn(visible != nullptr ? visible : "")) {
    int index = -1;
    std::istringstream text(item);
    if (!(text >> index) || index < 0 || index >= installedGpus()) break;
    indices.push_back(index);
  }
  return indices;
}

std::string busIdOf(int index) {
  std::array<char, 24> text{};
  snprintf(text.data(), text.size(), "0000:%02X:00.0", index + 1);
  return text.data();
}

CUuuid uuidOf(int index) {
  CUuuid uuid{};
  uuid.bytes[0] = static_cast<char>(index + 1);
  return uuid;
}

Process::Process() {
  const long jitter = setting("VGPU_JITTER_US", 0);
  const bool oneQueue = setting("CUDA_DEVICE_MAX_CONNECTIONS", 8) == 1;
  for (int ordinal = 0; ordinal < std::ssize(indices); ++ordinal) {
    gpus.push_back(std::make_unique<Gpu>(
        host, Gpu::Settings{.ordinal = ordinal,
                            .smCount = static_cast<int>(setting("VGPU_SMS", 8)),
                            .queues = oneQueue ? Queues::InOrder : Queues::PerStream,
                            .seed = static_cast<uint32_t>(getpid() + ordinal),
                            .timing = {.jitter = std::chrono::microseconds(jitter)},
                            .runsInline = jitter == 0,
                            .immortal = true,
                            .queueDepth = 1024,
                            .pollLag = std::chrono::milliseconds(20)}));
  }
  if (const char* names = getenv("VGPU_REFUSE")) refused = listIn(names);
  startedIn = getpid();
  pthread_atfork(nullptr, nullptr, [] { startedIn = -1; });
}

Process& Process::get() {
  require(startedIn != -1, "CUDA was started before the fork", Error::NotInitialized);
  static auto* process = new Process;
  require(!process->gpus.empty(), "no GPU is visible", Error::NoDevice);
  return *process;
}

Gpu& Process::gpu(int ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(gpus), "no such device", Error::InvalidDevice);
  return *gpus[ordinal];
}

std::vector<Gpu*>& contexts() {
  // Never freed, since other thread-local objects call CUDA when they are destroyed.
  thread_local auto* stack = new std::vector<Gpu*>{nullptr};
  return *stack;
}

Gpu& currentGpu() {
  Gpu*& current = contexts().back();
  if (current == nullptr) {
    require(!inDriverCall, "the thread has no current context", Error::InvalidContext);
    current = &Process::get().gpu(0);
    Process::get().hasContext[0] = true;
  }
  current->check();
  return *current;
}

Stream& streamOf(CUstream handle) {
  require(handle != CU_STREAM_PER_THREAD, "the virtual GPU has no per-thread default stream",
          Error::NotSupported);
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return currentGpu().legacyStream();
  return *reinterpret_cast<Stream*>(handle);
}

Stream& useStream(CUstream handle) {
  Stream& stream = streamOf(handle);
  ++stream.driverCalls;
  stream.gpu.check();
  return stream;
}

void unsafeDuringCapture() {
  Capture::refuseUnsafeCall(Process::get().host);
}

void runHostFunction(const std::function<void()>& function) {
  inHostFunction = true;
  function();
  inHostFunction = false;
}

cudaError_t runtimeCall(const Body& body, std::source_location caller) {
  const auto code = static_cast<cudaError_t>(call(body, caller, /*ofDriver=*/false));
  if (code != cudaSuccess && code != cudaErrorNotReady) lastError = code;
  return code;
}

CUresult driverCall(const Body& body, std::source_location caller) {
  return static_cast<CUresult>(call(body, caller, /*ofDriver=*/true));
}

}  // namespace vgpu

using namespace vgpu;

extern "C" void vgpuRefuseOnce(const char* name) {
  snprintf(refusedOnce.data(), refusedOnce.size(), "%s", name);
}

extern "C" void vgpuBeginCalls() {
  delete std::exchange(callNames, new std::string);
}

// Valid until this thread's next call of it.
extern "C" const char* vgpuEndCalls() {
  thread_local std::unique_ptr<std::string> names;
  names.reset(std::exchange(callNames, nullptr));
  return names ? names->c_str() : "";
}

cudaError_t cudaPeekAtLastError() {
  return lastError;
}

cudaError_t cudaGetLastError() {
  return std::exchange(lastError, cudaSuccess);
}

const char* cudaGetErrorString(cudaError_t error) {
  return textOf(error);
}

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaSuccess ? "cudaSuccess" : "cudaErrorOfVirtualGpu";
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = textOf(error);
  return CUDA_SUCCESS;
}
