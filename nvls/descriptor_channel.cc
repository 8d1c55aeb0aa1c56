#include "nvls/descriptor_channel.h"

#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"

namespace cohort::nvls {
namespace {

constexpr size_t kTokenLength = 32;

struct Letter {
  int sender = 0;
  std::array<char, kTokenLength> secret = {};
};

// A letter and the room for its descriptors, as sendmsg and recvmsg want them.
struct Envelope {
  Envelope() {
    message.msg_iov = &body;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  Letter letter;
  iovec body = {&letter, sizeof(letter)};
  alignas(cmsghdr) char control[CMSG_SPACE(DescriptorChannel::kMostDescriptors * sizeof(int))] = {};
  msghdr message = {};
};

absl::Status Failed(const char* call) {
  const int error = errno;
  return absl::ErrnoToStatus(
      error, absl::StrCat(call, " failed while passing memory handles over a Unix socket",
                          error == EMFILE || error == ETOOMANYREFS ? " (raise ulimit -n)" : ""));
}

absl::StatusOr<std::string> RandomToken() {
  std::string bytes(kTokenLength / 2, '\0');
  if (getrandom(bytes.data(), bytes.size(), 0) != std::ssize(bytes)) return Failed("getrandom");
  return absl::BytesToHexString(bytes);
}

absl::StatusOr<Descriptor> MakeSocket() {
  const int number = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (number < 0) return Failed("socket");
  return Descriptor(number);
}

// Calls bind or connect on a name in the abstract namespace.
int AtName(int (*call)(int, const sockaddr*, socklen_t), const Descriptor& socket,
           std::string_view name) {
  sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
  const size_t length = absl::StrCat("cohort-", name).copy(address.sun_path + 1, 2 * kTokenLength);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length);
}

// Process ids mean nothing across containers, so the secret tells a member from other processes.
bool IsSameUser(const Descriptor& connection) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

std::vector<Descriptor> Enclosed(msghdr& message) {
  std::vector<Descriptor> descriptors;
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part != nullptr;
       part = CMSG_NXTHDR(&message, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    for (size_t offset = 0; CMSG_LEN(offset) < part->cmsg_len; offset += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(part) + offset, sizeof(number));
      descriptors.emplace_back(number);
    }
  }
  return descriptors;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

absl::StatusOr<DescriptorChannel> DescriptorChannel::Open() {
  COHORT_ASSIGN_OR_RETURN(std::string name, RandomToken());
  COHORT_ASSIGN_OR_RETURN(std::string secret, RandomToken());
  COHORT_ASSIGN_OR_RETURN(Descriptor listener, MakeSocket());
  if (AtName(bind, listener, name) != 0) return Failed("bind");
  if (listen(listener.get(), SOMAXCONN) != 0) return Failed("listen");
  return DescriptorChannel(std::move(listener), std::move(name), std::move(secret));
}

std::string DescriptorChannel::Reach() {
  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network = {};
  stat("/proc/self/ns/net", &network);
  return absl::StrCat(host.data(), " (boot ", boot, ", network ", network.st_ino, ")");
}

absl::Status DescriptorChannel::Send(const std::string& address, int sender,
                                     std::span<const Descriptor> descriptors,
                                     internal::Instant deadline) {
  if (address.size() != 2 * kTokenLength || descriptors.empty() ||
      descriptors.size() > kMostDescriptors) {
    return absl::InvalidArgumentError("a letter needs a channel's address and 1 or 2 descriptors");
  }
  COHORT_ASSIGN_OR_RETURN(Descriptor connection, MakeSocket());
  while (AtName(connect, connection, address.substr(0, kTokenLength)) != 0) {
    if (errno != EAGAIN && errno != EINTR) return Failed("connect");
    if (internal::Now() >= deadline) {
      return absl::DeadlineExceededError(
          "a member's Unix socket stayed full until the deadline; raise net.core.somaxconn");
    }
    absl::SleepFor(absl::Milliseconds(1));
  }
  if (!IsSameUser(connection)) {
    return absl::PermissionDeniedError(
        "a member's Unix socket belongs to another user, who is given no GPU memory; run all ranks "
        "as one user");
  }
  Envelope envelope;
  envelope.letter.sender = sender;
  address.copy(envelope.letter.secret.data(), kTokenLength, kTokenLength);
  envelope.message.msg_controllen = CMSG_SPACE(descriptors.size() * sizeof(int));
  cmsghdr* const part = CMSG_FIRSTHDR(&envelope.message);
  part->cmsg_level = SOL_SOCKET;
  part->cmsg_type = SCM_RIGHTS;
  part->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
  for (size_t i = 0; i < descriptors.size(); ++i) {
    const int number = descriptors[i].get();
    std::memcpy(CMSG_DATA(part) + i * sizeof(int), &number, sizeof(number));
  }
  // A new connection has room for it, so this does not wait.
  if (sendmsg(connection.get(), &envelope.message, MSG_NOSIGNAL) != sizeof(Letter)) {
    return Failed("sendmsg");
  }
  connections_.push_back(std::move(connection));
  return absl::OkStatus();
}

absl::StatusOr<std::map<int, std::vector<Descriptor>>> DescriptorChannel::Collect(
    internal::Instant deadline) {
  std::map<int, std::vector<Descriptor>> letters;
  do {
    const Descriptor connection(
        accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (connection.get() < 0) {
      if (errno == EAGAIN) return letters;
      if (errno == EINTR || errno == ECONNABORTED) continue;
      return Failed("accept");
    }
    Envelope envelope;
    if (!IsSameUser(connection)) continue;
    const ssize_t size = recvmsg(connection.get(), &envelope.message, MSG_CMSG_CLOEXEC);
    if (size <= 0) continue;
    std::vector<Descriptor> descriptors = Enclosed(envelope.message);
    if (size != sizeof(Letter) ||
        std::string_view(envelope.letter.secret.data(), kTokenLength) != secret_) {
      continue;
    }
    if ((envelope.message.msg_flags & MSG_CTRUNC) != 0) {
      errno = EMFILE;
      return Failed("recvmsg");
    }
    letters[envelope.letter.sender] = std::move(descriptors);
  } while (internal::Now() < deadline);
  return absl::DeadlineExceededError("the deadline passed while memory handles were collected");
}

}  // namespace cohort::nvls
