// What copy engines and a stream's front end do: copies, fills and memory operations.
#include <cstring>

#include "tests/virtual_gpu/driver/memory.hpp"
#include "tests/virtual_gpu/model/memory_ops.hpp"

using namespace vgpu;

namespace {

void requireAllocated(const void* data, size_t bytes) {
  require(regionAt(data) && regionAt(static_cast<const char*>(data) + bytes - 1),
          "the range is not memory that CUDA knows");
}

void copyKnownMemory(Stream& stream, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  requireAllocated(to, bytes);
  requireAllocated(from, bytes);
  stream.enqueue({"a copy", Engine::Copy, [=](Execution& run) {
                    if (declare(run, {{from, bytes, Access::Read}, {to, bytes, Access::Write}})) {
                      copyAndWake(to, from, bytes);
                    }
                  }});
}

// Outside a capture, a pageable source is read at once, and a pageable destination is written
// before the call returns.
void copyAnyMemory(Stream& stream, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const bool fromPageable = !regionAt(from);
  const bool toPageable = !regionAt(to);
  if (!fromPageable && !toPageable) return copyKnownMemory(stream, to, from, bytes);

  const bool captured = stream.capture() != nullptr;
  std::shared_ptr<std::string> staged;
  if (fromPageable && !captured) {
    staged = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
  }
  stream.enqueue({"a copy", Engine::Copy, [=](Execution& run) {
                    if (!declare(run, {{from, fromPageable ? 0 : bytes, Access::Read},
                                       {to, toPageable ? 0 : bytes, Access::Write}})) {
                      return;
                    }
                    auto& traffic = run.stream.account().traffic[static_cast<size_t>(Engine::Copy)];
                    traffic[static_cast<size_t>(Locality::Host)] += bytes;
                    memcpy(to, staged ? staged->data() : from, bytes);
                  }});
  if (toPageable && !captured) stream.synchronize();
}

template <class Word>
void fill(Stream& stream, void* to, Word value, size_t count) {
  if (count == 0) return;
  require(reinterpret_cast<uintptr_t>(to) % sizeof value == 0, "the address is not aligned");
  requireAllocated(to, count * sizeof value);
  stream.enqueue({"a memset", Engine::Copy, [=](Execution& run) {
                    if (!declare(run, {{to, count * sizeof value, Access::Write}})) return;
                    std::fill_n(static_cast<Word*>(to), count, value);
                  }});
}

MemoryOp modelOf(const CUstreamBatchMemOpParams& given) {
  using Kind = MemoryOp::Kind;
  const bool wide = given.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64 ||
                    given.operation == CU_STREAM_MEM_OP_WAIT_VALUE_64;
  // The fields of a write and of a wait are laid out alike.
  const auto& fields = given.waitValue;
  MemoryOp op{Kind::Release, wide, pointerOf(fields.address), wide ? fields.value64 : fields.value};
  if (given.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32 ||
      given.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64) {
    require(fields.flags == CU_STREAM_WRITE_VALUE_DEFAULT, "a write always has its barrier");
    return op;
  }
  require((wide || given.operation == CU_STREAM_MEM_OP_WAIT_VALUE_32) &&
              fields.flags <= CU_STREAM_WAIT_VALUE_AND,
          "the virtual GPU lacks this operation", Error::NotSupported);
  op.kind = std::array{Kind::AwaitAtLeast, Kind::AwaitEqual, Kind::AwaitAnd}[fields.flags];
  return op;
}

void perform(Stream& stream, const std::vector<MemoryOp>& ops) {
  for (const MemoryOp& op : ops) {
    requireAllocated(op.address, op.wide ? 8 : 4);
    // NVIDIA/nccl#2052. Which error a real driver gives is not known.
    require(Process::get().driverVersion < 13010 ||
                localityOf(regionAt(op.address).value(), stream.gpu) != Locality::Peer,
            "from CUDA 13.1, a memory operation may not target a peer's memory");
  }
  stream.enqueue(batchOf(ops));
  // A wait comes after the latest write that this process has enqueued to its word.
  static std::mutex mutex;
  static auto* writers = new std::map<void*, Clock>;
  const std::lock_guard lock(mutex);
  const bool captured = stream.capture() != nullptr;
  for (const MemoryOp& op : captured ? std::vector<MemoryOp>() : ops) {
    if (op.writes()) {
      (*writers)[op.address] = stream.clock();
    } else if (const auto writer = writers->find(op.address); writer != writers->end()) {
      stream.assume(writer->second);
    }
  }
}

}  // namespace

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return runtimeCall([&] { copyAnyMemory(useStream(stream), to, from, bytes); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return runtimeCall([&] {
    unsafeDuringCapture();
    copyAnyMemory(useStream(nullptr), to, from, bytes);
    if (kind != cudaMemcpyDeviceToDevice) streamOf(nullptr).synchronize();
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return runtimeCall([&] { copyAnyMemory(useStream(stream), to, from, bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return driverCall(
      [&] { copyKnownMemory(useStream(stream), pointerOf(to), pointerOf(from), bytes); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return driverCall(
      [&] { copyAnyMemory(useStream(stream), pointerOf(to), pointerOf(from), bytes); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return runtimeCall([&] { fill(useStream(stream), to, static_cast<uint8_t>(value), bytes); });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return driverCall([&] { fill(useStream(stream), pointerOf(to), value, count); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return driverCall([&] { fill(useStream(stream), pointerOf(to), value, count); });
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* given,
                            unsigned flags) {
  return driverCall([&] {
    require(flags == 0, "the flags are reserved");
    std::vector<MemoryOp> ops;
    for (const auto& op : std::span(given, count)) ops.push_back(modelOf(op));
    perform(useStream(stream), ops);
  });
}
