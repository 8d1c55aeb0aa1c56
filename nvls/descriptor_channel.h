#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/clock.h"

namespace cohort::nvls {

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }

 private:
  int number_;
};

// Passes descriptors between processes of one user on one host, over a Unix socket with no file.
// A letter is queued without the receiver's help, so all can send first and collect afterwards,
// and nobody waits for a peer that has died.
class DescriptorChannel {
 public:
  static constexpr size_t kMostDescriptors = 2;  // In one letter.

  static absl::StatusOr<DescriptorChannel> Open();

  // Equal for processes that can reach one another's mailboxes.
  static std::string Reach();

  // For senders alone: it includes the secret that admits them. Printable, with no spaces.
  std::string address() const { return name_ + secret_; }

  // Refuses a channel of another user.
  absl::Status Send(const std::string& address, int sender, std::span<const Descriptor> descriptors,
                    internal::Instant deadline);

  // The letters that have arrived, by sender. Those of another user, or without the secret, are
  // dropped.
  absl::StatusOr<std::map<int, std::vector<Descriptor>>> Collect(internal::Instant deadline);

 private:
  DescriptorChannel(Descriptor listener, std::string name, std::string secret)
      : listener_(std::move(listener)), name_(std::move(name)), secret_(std::move(secret)) {}

  Descriptor listener_;
  std::string name_;
  std::string secret_;
  std::vector<Descriptor> connections_;  // Kept open until the receivers have collected.
};

}  // namespace cohort::nvls
