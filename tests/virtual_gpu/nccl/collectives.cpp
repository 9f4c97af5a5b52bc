// NCCL's collectives, sends and receives, with the checks of its arguments.
#include <cstring>

#include "tests/virtual_gpu/nccl/group.hpp"
#include "tests/virtual_gpu/nccl/reduction.hpp"

using namespace vgpu;
using namespace vgpu::nccl;

namespace {

constexpr int kAllRanks = -1;

struct Arguments {
  const char* name;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclComm_t comm;
  cudaStream_t stream;
  std::optional<int> root{};
  ncclRedOp_t op = ncclSum;

  size_t bytes() const { return count * sizeOf(type); }
  bool isRoot(int rank) const { return !root || *root == rank; }

  Call begin() const {
    const Mesh& mesh = ncclComm::checked(comm).mesh;
    demand(type >= 0 && type < ncclNumTypes, "an invalid type");
    demand(!root || (*root >= 0 && *root < mesh.size), "the root or peer is out of range");
    demand(op >= 0 && (op < ncclNumOps || comm->factors.contains(op)), "an invalid operator");
    // NCCL takes the default stream to be that of the communicator's device.
    Stream& used = stream == nullptr ? comm->gpu.legacyStream() : streamOf(stream);
    ++used.driverCalls;
    return {name,
            *comm,
            used,
            {},
            0,
            {std::hash<std::string_view>()(name), bytes(),
             static_cast<uint64_t>(std::min(op, ncclNumOps)),
             static_cast<uint64_t>(root.value_or(kAllRanks))}};
  }
};

const char* at(const void* data, size_t offset) {
  return static_cast<const char*>(data) + offset;
}

// Each root gets the reduction of the `count` elements at `stride` bytes times its rank.
void reduce(const Arguments& given, size_t stride, const std::optional<Factor>& factor) {
  Mesh& mesh = given.comm->mesh;
  const size_t bytes = given.bytes();
  std::string own(at(given.input, 0), bytes + stride * (mesh.size - 1));
  const size_t ownCount = own.size() / sizeOf(given.type);
  if (factor) {
    multiply(given.type, own.data(), ownCount,
             factor->onDevice != nullptr ? factor->onDevice : &factor->bits);
  }
  const bool averages = given.op == ncclAvg;
  if (averages && !isInteger(given.type)) divide(given.type, own.data(), ownCount, mesh.size);

  const bool takes = given.isRoot(mesh.rank);
  std::string terms(takes ? bytes * mesh.size : 0, 0);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < mesh.size; ++peer) {
    if (given.isRoot(peer)) transfers.push_back(sendTo(peer, &own[stride * peer], bytes));
    if (takes) transfers.push_back(receiveFrom(peer, &terms[bytes * peer], bytes));
  }
  if (!mesh.move(Channel::Collectives, transfers) || !takes) return;
  for (int peer = 1; peer < mesh.size; ++peer) {
    combine(given.type, given.op, terms.data(), &terms[bytes * peer], given.count);
  }
  if (averages && isInteger(given.type)) divide(given.type, terms.data(), given.count, mesh.size);
  memcpy(given.output, terms.data(), bytes);
}

ncclResult_t submitReduction(const Arguments& given, bool scatters) {
  return call([&] {
    Call made = given.begin();
    const size_t bytes = given.bytes();
    const size_t size = made.comm.mesh.size;
    std::optional<Factor> factor;
    if (given.op >= ncclNumOps) {
      factor = made.comm.factors.at(given.op);
      demand(factor->type == given.type, "the operator was made for another type");
      if (factor->onDevice != nullptr) {
        made.ranges.push_back({factor->onDevice, sizeOf(given.type), Access::Read});
      }
    }
    if (bytes == 0) return;
    made.ranges.push_back({given.input, scatters ? bytes * size : bytes, Access::Read});
    if (given.isRoot(made.comm.mesh.rank))
      made.ranges.push_back({given.output, bytes, Access::Write});
    made.bytesSent = scatters     ? bytes * (size - 1)
                     : given.root ? (given.isRoot(made.comm.mesh.rank) ? 0 : bytes)
                                  : 2 * bytes * (size - 1) / size;
    made.run = [=] { reduce(given, scatters ? bytes : 0, factor); };
    submit(std::move(made));
  });
}

// Each root gets from every rank the block at `stride` bytes times the root's rank.
ncclResult_t submitGather(const Arguments& given, bool allToAll) {
  return call([&] {
    Call made = given.begin();
    Mesh& mesh = made.comm.mesh;
    const size_t bytes = given.bytes();
    if (bytes == 0) return;
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < mesh.size; ++peer) {
      if (given.isRoot(peer)) {
        transfers.push_back(sendTo(peer, at(given.input, allToAll ? bytes * peer : 0), bytes));
        made.bytesSent += peer != mesh.rank ? bytes : 0;
      }
      if (given.isRoot(mesh.rank)) {
        transfers.push_back(
            receiveFrom(peer, static_cast<char*>(given.output) + bytes * peer, bytes));
      }
    }
    made.ranges.push_back({given.input, allToAll ? bytes * mesh.size : bytes, Access::Read});
    for (const Transfer& transfer : transfers) {
      // In place, a rank's own block is not written.
      if (transfer.sends || transfer.data == given.input) continue;
      made.ranges.push_back({transfer.data, bytes, Access::Write});
    }
    made.run = [&mesh, transfers] { mesh.move(Channel::Collectives, transfers); };
    submit(std::move(made));
  });
}

ncclResult_t submitTransfer(const Arguments& given, const Transfer& transfer) {
  return call([&] {
    Call made = given.begin();
    made.ranges = {{transfer.data, transfer.bytes, transfer.sends ? Access::Read : Access::Write}};
    made.bytesSent = transfer.sends && transfer.peer != made.comm.mesh.rank ? transfer.bytes : 0;
    made.transfer = transfer;
    submit(std::move(made));
  });
}

}  // namespace

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submitReduction({__func__, input, output, count, type, comm, stream, {}, op}, false);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submitReduction({__func__, input, output, count, type, comm, stream, {}, op}, true);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return submitReduction({__func__, input, output, count, type, comm, stream, root, op}, false);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submitGather({__func__, input, output, count, type, comm, stream}, false);
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return submitGather({__func__, input, output, count, type, comm, stream, root}, false);
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return submitGather({__func__, input, output, count, type, comm, stream}, true);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  const Arguments given{__func__, input, output, count, type, comm, stream, root};
  return call([&] {
    Call made = given.begin();
    Mesh& mesh = made.comm.mesh;
    const size_t bytes = given.bytes();
    if (bytes == 0) return;
    std::vector<Transfer> transfers{receiveFrom(root, output, bytes)};
    if (mesh.rank == root) {
      for (int peer = 0; peer < mesh.size; ++peer) transfers.push_back(sendTo(peer, input, bytes));
      made.ranges.push_back({input, bytes, Access::Read});
    }
    if (mesh.rank != root || input != output) made.ranges.push_back({output, bytes, Access::Write});
    made.bytesSent = (mesh.rank + 1) % mesh.size != root ? bytes : 0;
    made.run = [&mesh, transfers] { mesh.move(Channel::Collectives, transfers); };
    submit(std::move(made));
  });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const Arguments given{__func__, data, nullptr, count, type, comm, stream, peer};
  return submitTransfer(given, sendTo(peer, data, given.bytes()));
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const Arguments given{__func__, nullptr, data, count, type, comm, stream, peer};
  return submitTransfer(given, receiveFrom(peer, data, given.bytes()));
}
