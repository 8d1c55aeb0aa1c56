#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "tests/sim/world.h"

namespace cohort::test::model {

// Memory that processes find by name.
class Segment {
 public:
  // Null if there is none of this name and `size` is 0.
  static std::unique_ptr<Segment> Open(uint64_t key, size_t size);
  explicit Segment(std::unique_ptr<Hold> hold);
  ~Segment();

  size_t size() const { return hold_->object().size; }
  template <typename T>
  T* At(size_t offset) const {
    return reinterpret_cast<T*>(bytes_ + offset);
  }

 private:
  const std::unique_ptr<Hold> hold_;
  char* const bytes_;
};

// How one rank of a communicator meets the others. Host threads and kernels each have a lane, on
// which all ranks take the same steps in the same order.
class Channel {
 public:
  enum Lane { kHost, kKernel };
  // What a rank has announced.
  enum Flag : uint32_t { kAtBarrier = 1, kDisconnected = 2, kGone = 4 };

  static constexpr size_t kBoxBytes = 128 << 10;
  static constexpr size_t kMailBytes = 32 << 10;

  // One direction between two ranks. It holds one message at a time.
  struct Mailbox {
    std::atomic<bool> has_sender, has_receiver, full;
    size_t total;  // Of the transfer that the message is part of.
  };

  Channel(uint64_t key, int rank, int size);

  // Fails if the ranks disagree on the size, or two claim one rank.
  bool Join();
  void Announce(Flag flag);
  bool Announced(int peer, Flag flag) const;
  bool IsLost(int peer, bool probe) const;  // Gone or, which takes a probe, dead.
  void Ring();

  // Makes every wait fail for as long as there are more stops than resumptions.
  void Stop();
  void Resume() { --stops_; }
  bool stopped() const { return stops_ > 0; }
  // While deaf, kernels do not notice a stop.
  void SetDeaf(bool deaf) { deaf_ = deaf; }
  bool StopsNow(Lane lane) const { return stopped() && !(lane == kKernel && deaf_); }
  // A socket tells when its other end closes. Over NVLink alone, a kernel is never told.
  void UseNetwork() { on_network_ = true; }
  bool on_network() const { return on_network_; }
  bool remote_error() const { return remote_error_; }

  // Waits until `ready`, or fails when stopped. If `lost` says that it waits in vain, a host thread
  // fails too, whereas a kernel stays, and over a network reports a remote error. `lost` gets
  // `probe` as true now and then.
  ncclResult_t Wait(Lane lane, const std::function<bool()>& ready,
                    const std::function<bool(bool probe)>& lost = nullptr);

  // A barrier. Ranks that arrive with different tags are in different calls, and wait for ever.
  ncclResult_t Step(Lane lane, uint64_t tag, bool notice_loss = true);
  // A step on the host's lane that gathers one value from each rank.
  ncclResult_t Exchange(uint64_t tag, uint64_t value, std::vector<uint64_t>& all);

  // A kernel fills its outbox before a step, and reads its peers' after it.
  char* Outbox() const { return Box(rank_, steps_[kKernel]); }
  char* Posted() const { return Box(rank_, steps_[kKernel] - 1); }
  const char* Inbox(int peer) const { return Box(peer, steps_[kKernel] - 1); }

  Mailbox& mailbox(int from, int to) const;
  char* Mail(int from, int to) const;

 private:
  struct Header;
  struct Member;

  Header& header() const;
  Member& member(int rank) const;
  char* Box(int rank, uint64_t step) const;

  const int rank_;
  const int size_;
  const size_t mailboxes_, boxes_, mail_, end_;  // Offsets in the segment.
  const std::unique_ptr<Segment> segment_;
  std::atomic<bool> joined_ = false;
  uint64_t steps_[2] = {};
  std::atomic<int> stops_ = 0;
  std::atomic<bool> on_network_ = false;
  std::atomic<bool> deaf_ = false;
  std::atomic<bool> remote_error_ = false;
};

}  // namespace cohort::test::model
