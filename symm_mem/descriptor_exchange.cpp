#include "symm_mem/descriptor_exchange.hpp"

#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <thread>

namespace fsdp {
namespace {

constexpr size_t kLongestTicket = 128;
constexpr timeval kPatience{.tv_sec = 60, .tv_usec = 0};

std::string randomName() {
  std::random_device random;
  return concat(std::hex, random(), '-', random(), '-', random());
}

// A leading zero byte puts the name in the abstract namespace, which leaves nothing behind.
sockaddr_un addressOf(const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

Descriptor openSocket() {
  return Descriptor(checkSystem(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "socket"));
}

void boundWaits(const Descriptor& connection) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(connection.get(), SOL_SOCKET, option, &kPatience, sizeof kPatience);
  }
}

bool isSameUser(const Descriptor& connection) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

// One byte of payload, with room for one descriptor beside it.
struct Envelope {
  Envelope() {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char payload = 0;
  iovec body{&payload, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

class Server {
 public:
  // Never destroyed: its thread serves until the process ends.
  static Server& instance() {
    static auto* server = new Server;
    return *server;
  }

  std::string add(int descriptor) {
    std::string ticket = concat(name_, '/', randomName());
    const std::lock_guard lock(mutex_);
    offers_[ticket] = descriptor;
    return ticket;
  }

  void remove(const std::string& ticket) {
    const std::lock_guard lock(mutex_);
    offers_.erase(ticket);
  }

 private:
  Server() {
    const sockaddr_un address = addressOf(name_);
    checkSystem(bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
                "bind");
    checkSystem(listen(socket_.get(), SOMAXCONN), "listen");
    std::thread([this] { serve(); }).detach();
  }

  [[noreturn]] void serve() {
    pthread_setname_np(pthread_self(), "fsdp_handles");
    for (;;) {
      const Descriptor connection(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (connection.get() < 0) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));  // out of descriptors
      } else if (isSameUser(connection)) {
        answer(connection);
      }
    }
  }

  void answer(const Descriptor& connection) {
    boundWaits(connection);
    std::array<char, kLongestTicket> ticket{};
    const ssize_t length =
        TEMP_FAILURE_RETRY(recv(connection.get(), ticket.data(), ticket.size(), 0));
    if (length <= 0) return;

    const std::lock_guard lock(mutex_);
    const auto offer = offers_.find(std::string(ticket.data(), length));
    if (offer == offers_.end()) return;
    Envelope envelope;
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(rights), &offer->second, sizeof(int));
    TEMP_FAILURE_RETRY(sendmsg(connection.get(), &envelope.header, MSG_NOSIGNAL));
  }

  std::string name_ = "fsdp-backend-" + randomName();
  Descriptor socket_ = openSocket();
  std::mutex mutex_;
  std::map<std::string, int> offers_;
};

}  // namespace

DescriptorOffer::DescriptorOffer(Descriptor descriptor)
    : descriptor_(std::move(descriptor)), ticket_(Server::instance().add(descriptor_.get())) {}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has started the server
DescriptorOffer::~DescriptorOffer() {
  Server::instance().remove(ticket_);
}

Descriptor claimDescriptor(const std::string& ticket) {
  const Descriptor connection = openSocket();
  boundWaits(connection);
  const sockaddr_un address = addressOf(ticket.substr(0, ticket.find('/')));
  checkSystem(TEMP_FAILURE_RETRY(connect(
                  connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address)),
              "it may be on another node, as connect");
  if (!isSameUser(connection)) throw Unavailable("it belongs to another user");
  checkSystem(
      TEMP_FAILURE_RETRY(send(connection.get(), ticket.data(), ticket.size(), MSG_NOSIGNAL)),
      "send");

  Envelope envelope;
  checkSystem(TEMP_FAILURE_RETRY(recvmsg(connection.get(), &envelope.header, MSG_CMSG_CLOEXEC)),
              "recvmsg");
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) {
    throw Unavailable("no descriptor came: the memory is gone, or this process has too many open");
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return Descriptor(number);
}

}  // namespace fsdp
