#include "tests/virtual_gpu/nccl/mesh.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <deque>
#include <map>

#include "tests/virtual_gpu/model/refusal.hpp"

namespace vgpu::nccl {
namespace {

using fsdp::Descriptor;
using namespace std::chrono_literals;

// A path, since an abstract name does not reach other network namespaces.
sockaddr_un addressOf(const std::string& name, int rank) {
  sockaddr_un address{AF_UNIX, {}};
  snprintf(address.sun_path, sizeof address.sun_path, P_tmpdir "/virtual-nccl-%zx-%d",
           std::hash<std::string>()(name), rank);
  return address;
}

const sockaddr* generic(const sockaddr_un& address) {
  return reinterpret_cast<const sockaddr*>(&address);
}

void checkSystem(bool succeeded) {
  if (!succeeded) throw Refusal(Error::OperatingSystem, strerror(errno));
}

Descriptor makeSocket() {
  const int number = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  checkSystem(number >= 0);
  return Descriptor(number);
}

}  // namespace

// Each rank calls those below it, and then answers those above.
Mesh::Mesh(const std::string& name, int rank, int size, const Fault& fault)
    : rank(rank), size(size), fault_(fault) {
  const int channels = static_cast<int>(sockets_.size());
  for (auto& sockets : sockets_) sockets.resize(size);
  const Descriptor listener = makeSocket();
  const sockaddr_un own = addressOf(name, rank);
  checkSystem(bind(listener.get(), generic(own), sizeof own) == 0 &&
              listen(listener.get(), channels * size) == 0);
  for (int peer = 0; peer < rank; ++peer) {
    for (int channel = 0; channel < channels; ++channel) {
      const Descriptor& link = sockets_[channel][peer] = makeSocket();
      const sockaddr_un address = addressOf(name, peer);
      while (connect(link.get(), generic(address), sizeof address) != 0) {
        std::this_thread::sleep_for(2ms);
      }
      const std::array hello{channel, rank};
      checkSystem(send(link.get(), &hello, sizeof hello, MSG_NOSIGNAL) > 0);
    }
  }
  for (int left = channels * (size - 1 - rank); left > 0; --left) {
    const auto number = TEMP_FAILURE_RETRY(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    checkSystem(number >= 0);
    Descriptor link(static_cast<int>(number));
    std::array<int, 2> hello{};
    checkSystem(TEMP_FAILURE_RETRY(recv(link.get(), &hello, sizeof hello, MSG_WAITALL)) > 0);
    sockets_.at(hello[0]).at(hello[1]) = std::move(link);
  }
  unlink(own.sun_path);
}

bool Mesh::move(Channel channel, const std::vector<Transfer>& transfers) {
  std::map<std::pair<int, bool>, std::deque<Transfer>> lanes;
  for (const Transfer& transfer : transfers) {
    if (transfer.bytes > 0) lanes[{transfer.peer, transfer.sends}].push_back(transfer);
  }
  auto& out = lanes[{rank, true}];
  auto& in = lanes[{rank, false}];
  for (; !in.empty() && !out.empty(); in.pop_front(), out.pop_front()) {
    memmove(in.front().data, out.front().data, std::min(in.front().bytes, out.front().bytes));
  }

  while (!stopped()) {
    std::vector<pollfd> waiting;
    for (auto& [lane, queue] : lanes) {
      if (queue.empty()) continue;
      const auto [peer, sends] = lane;
      Transfer& next = queue.front();
      const int link = sockets_[static_cast<size_t>(channel)][peer].get();
      const ssize_t done = sends ? send(link, next.data, next.bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                 : recv(link, next.data, next.bytes, MSG_DONTWAIT);
      if (done == 0 || (done < 0 && errno != EAGAIN && errno != EINTR)) {
        lostPeer = peer;
        hang();
        return false;
      }
      if (done > 0) {
        next.data += done;
        next.bytes -= done;
      }
      if (next.bytes == 0) queue.pop_front();
      if (!queue.empty()) waiting.push_back({link, sends ? short{POLLOUT} : short{POLLIN}, 0});
    }
    if (waiting.empty()) return true;
    poll(waiting.data(), waiting.size(), 20);
  }
  return false;
}

void Mesh::hang() const {
  while (!stopped()) std::this_thread::sleep_for(10ms);
}

}  // namespace vgpu::nccl
