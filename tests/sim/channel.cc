#include "tests/sim/channel.h"

#include <sys/mman.h>

#include "tests/sim/driver.h"

namespace cohort::test::model {
namespace {

constexpr int kProbeMilliseconds = 100;

size_t WholePages(size_t bytes) { return (bytes + 4095) / 4096 * 4096; }

}  // namespace

std::unique_ptr<Segment> Segment::Open(uint64_t key, size_t size) {
  std::unique_ptr<Hold> hold = Hold::Segment(key, size);
  return hold ? std::make_unique<Segment>(std::move(hold)) : nullptr;
}

Segment::Segment(std::unique_ptr<Hold> hold)
    : hold_(std::move(hold)),
      bytes_(static_cast<char*>(hold_->Map(nullptr, size(), PROT_READ | PROT_WRITE))) {}

Segment::~Segment() { munmap(bytes_, size()); }

struct Channel::Header {
  std::atomic<uint32_t> bell;
  std::atomic<uint64_t> arrivals[2];
};

// Nobody gets two steps ahead of a peer, so two of whatever a step carries are enough.
struct Channel::Member {
  std::atomic<uint64_t> process;
  std::atomic<uint32_t> flags;
  std::atomic<uint64_t> steps[2];
  uint64_t tags[2][2];
  uint64_t values[2];
};

Channel::Channel(uint64_t key, int rank, int size)
    : rank_(rank),
      size_(size),
      mailboxes_(sizeof(Header) + sizeof(Member) * size),
      boxes_(WholePages(mailboxes_ + sizeof(Mailbox) * size * size)),
      mail_(boxes_ + 2 * kBoxBytes * size),
      end_(mail_ + kMailBytes * size * size),
      segment_(Segment::Open(key, end_)) {}

Channel::Header& Channel::header() const { return *segment_->At<Header>(0); }
Channel::Member& Channel::member(int rank) const {
  return segment_->At<Member>(sizeof(Header))[rank];
}

char* Channel::Box(int rank, uint64_t step) const {
  return segment_->At<char>(boxes_ + (2 * rank + step % 2) * kBoxBytes);
}

Channel::Mailbox& Channel::mailbox(int from, int to) const {
  return segment_->At<Mailbox>(mailboxes_)[from * size_ + to];
}

char* Channel::Mail(int from, int to) const {
  return segment_->At<char>(mail_ + (from * size_ + to) * kMailBytes);
}

bool Channel::Join() {
  uint64_t nobody = 0;
  return joined_ = segment_->size() == end_ &&
                   member(rank_).process.compare_exchange_strong(nobody, ThisProcess());
}

void Channel::Announce(Flag flag) {
  if (!joined_) return;
  member(rank_).flags |= flag;
  Ring();
}

bool Channel::Announced(int peer, Flag flag) const { return member(peer).flags & flag; }

bool Channel::IsLost(int peer, bool probe) const {
  const uint64_t process = member(peer).process;
  return Announced(peer, kGone) || (probe && process != 0 && !IsAlive(process));
}

void Channel::Ring() {
  ++header().bell;
  WakeAll(header().bell);
}

void Channel::Stop() {
  ++stops_;
  Ring();
}

ncclResult_t Channel::Wait(Lane lane, const std::function<bool()>& ready,
                           const std::function<bool(bool)>& lost) {
  for (bool probe = false;;) {
    const uint32_t seen = header().bell;
    // In this order, since a peer may do its part and then leave.
    const bool in_vain = lost && lost(probe);
    if (ready()) return ncclSuccess;
    if (StopsNow(lane)) return ncclInternalError;
    if (in_vain && lane == kHost) return ncclRemoteError;
    if (in_vain && on_network_) remote_error_ = true;
    probe = !SleepOn(header().bell, seen, kProbeMilliseconds);
  }
}

ncclResult_t Channel::Step(Lane lane, uint64_t tag, bool notice_loss) {
  if (StopsNow(lane)) return ncclInternalError;
  const uint64_t step = steps_[lane]++;
  const uint64_t everyone = (step + 1) * size_;
  member(rank_).tags[lane][step % 2] = tag;
  member(rank_).steps[lane] = step + 1;
  if (++header().arrivals[lane] == everyone) Ring();

  const auto ready = [&] {
    if (header().arrivals[lane] < everyone) return false;
    for (int peer = 0; peer < size_; ++peer) {
      if (member(peer).steps[lane] <= step || member(peer).tags[lane][step % 2] != tag)
        return false;
    }
    return true;
  };
  return Wait(lane, ready, [&](bool probe) {
    for (int peer = 0; notice_loss && peer < size_; ++peer) {
      if (IsLost(peer, probe) && member(peer).steps[lane] <= step) return true;
    }
    return false;
  });
}

ncclResult_t Channel::Exchange(uint64_t tag, uint64_t value, std::vector<uint64_t>& all) {
  const uint64_t step = steps_[kHost];
  member(rank_).values[step % 2] = value;
  // Before the first exchange ranks know only the id's maker, not one another.
  SIM_TRY(Step(kHost, tag, /*notice_loss=*/step > 0));
  all.resize(size_);
  for (int peer = 0; peer < size_; ++peer) all[peer] = member(peer).values[step % 2];
  return ncclSuccess;
}

}  // namespace cohort::test::model
