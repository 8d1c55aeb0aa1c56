#include "tools/switch/pool.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

namespace cohort::tools::nvswitch {
namespace {

// The bytes of the file whose locks stand for something.
constexpr off_t kTurnByte = 0;
constexpr off_t kFirstGpuByte = 1;
constexpr off_t kFirstObjectByte = kFirstGpuByte + kGpus;

bool SetLock(int descriptor, off_t byte, short type, int command = F_OFD_SETLK) {
  struct flock lock = {type, SEEK_SET, byte, 1, 0};
  while (fcntl(descriptor, command, &lock) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

bool IsLocked(int descriptor, off_t byte) {
  struct flock lock = {F_WRLCK, SEEK_SET, byte, 1, 0};
  return fcntl(descriptor, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

int Duplicate(int descriptor) { return fcntl(descriptor, F_DUPFD_CLOEXEC, 0); }

}  // namespace

// The file's contents, which start as zeros. What is not atomic changes only during a Turn.
struct Pool::Shared {
  struct Object {
    enum { kGone, kUnbound, kHasSlot, kRefused } state;
    unsigned devices;
    size_t size;
    unsigned long long handle_types;
    std::atomic<unsigned> added;
    std::atomic<int> holds;  // A process that ends does not take its own off.
  };

  NodeSettings settings;
  CohortSwitchPool counts;
  bool used_by_nccl;  // Since the pool was last empty.
  std::atomic<int> skipped_kernels;
  int refusals;
  std::array<char, 1024> first_refusal;
  int objects_end;
  std::array<Object, kMostObjects> objects;
};

// Excludes all other threads of all processes, and accounts for the objects that have ended.
class Pool::Turn {
 public:
  explicit Turn(Pool& pool) : pool_(pool), lock_(pool.mutex_) {
    SetLock(pool.descriptor_, kTurnByte, F_WRLCK, F_OFD_SETLKW);
    Shared& shared = *pool.shared_;
    CohortSwitchPool& counts = shared.counts;
    for (int index = 0; index < shared.objects_end; ++index) {
      Shared::Object& object = shared.objects[index];
      if (object.state == object.kGone || IsLocked(pool.descriptor_, kFirstObjectByte + index)) {
        continue;
      }
      const int slots = object.state == object.kHasSlot ? 1 : 0;
      object.state = object.kGone;
      --counts.objects;
      counts.slots_in_use -= slots;
      if (object.holds == 0) continue;
      ++counts.abandoned_objects;
      counts.abandoned_slots += slots;
    }
    if (counts.objects == 0 && shared.used_by_nccl) {
      shared.used_by_nccl = false;
      if (counts.abandoned_objects == 0) ++counts.times_emptied;
    }
  }
  ~Turn() { SetLock(pool_.descriptor_, kTurnByte, F_UNLCK); }

 private:
  Pool& pool_;
  const std::lock_guard<std::mutex> lock_;
};

Pool::Hold::Hold(Pool& pool, int descriptor, int index)
    : pool_(pool), descriptor_(descriptor), index_(index) {
  ++pool_.shared_->objects[index_].holds;
}

Pool::Hold::~Hold() {
  --pool_.shared_->objects[index_].holds;
  close(descriptor_);
}

size_t Pool::Hold::size() const { return pool_.shared_->objects[index_].size; }

unsigned long long Pool::Hold::handle_types() const {
  return pool_.shared_->objects[index_].handle_types;
}

int Pool::Hold::Export() const { return Duplicate(descriptor_); }

bool Pool::Hold::AddDevice() {
  const Turn turn(pool_);
  Shared::Object& object = pool_.shared_->objects[index_];
  if (object.added == object.devices) return false;
  ++object.added;
  return true;
}

void Pool::Hold::AwaitDevices() const {
  const Shared::Object& object = pool_.shared_->objects[index_];
  while (object.added < object.devices) usleep(200);
}

bool Pool::Hold::TakeSlot(bool by_nccl) {
  const Turn turn(pool_);
  Shared::Object& object = pool_.shared_->objects[index_];
  CohortSwitchPool& counts = pool_.shared_->counts;
  if (object.state == object.kUnbound && counts.slots_in_use >= counts.slots) {
    object.state = object.kRefused;
  } else if (object.state == object.kUnbound) {
    object.state = object.kHasSlot;
    counts.peak_slots = std::max(counts.peak_slots, ++counts.slots_in_use);
    pool_.shared_->used_by_nccl |= by_nccl;
  }
  return object.state == object.kHasSlot;
}

Pool::Pool(std::string path, int descriptor, Shared* shared)
    : path_(std::move(path)), descriptor_(descriptor), shared_(shared) {}

Pool::~Pool() {
  munmap(shared_, sizeof(Shared));
  close(descriptor_);
}

std::unique_ptr<Pool> Pool::Map(const std::string& path, int flags) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC | flags, 0600);
  if (descriptor < 0) return nullptr;
  // Taking the pages now turns a full file system into an error, and not into a later SIGBUS.
  errno = flags & O_CREAT ? posix_fallocate(descriptor, 0, sizeof(Shared)) : 0;
  void* const memory =
      errno != 0 ? MAP_FAILED
                 : mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) {
    close(descriptor);
    return nullptr;
  }
  return std::unique_ptr<Pool>(new Pool(path, descriptor, static_cast<Shared*>(memory)));
}

std::unique_ptr<Pool> Pool::Create(const std::string& path, const NodeSettings& settings) {
  std::unique_ptr<Pool> pool = Map(path, O_CREAT | O_EXCL);
  if (pool == nullptr || !SetLock(pool->descriptor_, kTurnByte, F_UNLCK)) return nullptr;
  pool->shared_->settings = settings;
  return pool;
}

std::unique_ptr<Pool> Pool::Open(const std::string& path) { return Map(path, 0); }

const NodeSettings& Pool::settings() const { return shared_->settings; }

std::unique_ptr<Pool::Hold> Pool::NewObject(unsigned devices, size_t size,
                                            unsigned long long handle_types) {
  const Turn turn(*this);
  int index = 0;
  while (index < kMostObjects && shared_->objects[index].state != Shared::Object::kGone) ++index;
  const int descriptor = index < kMostObjects ? open(path_.c_str(), O_RDWR | O_CLOEXEC) : -1;
  if (descriptor < 0) return nullptr;
  // The offset travels with the description, and names the object.
  if (!SetLock(descriptor, kFirstObjectByte + index, F_WRLCK) ||
      lseek(descriptor, index, SEEK_SET) != index) {
    close(descriptor);
    return nullptr;
  }
  new (&shared_->objects[index])
      Shared::Object{Shared::Object::kUnbound, devices, size, handle_types, 0, 0};
  shared_->objects_end = std::max(shared_->objects_end, index + 1);
  ++shared_->counts.objects;
  ++shared_->counts.objects_made;
  return std::unique_ptr<Hold>(new Hold(*this, descriptor, index));
}

bool Pool::IsObject(int descriptor) const {
  struct stat theirs = {};
  struct stat ours = {};
  return fstat(descriptor, &theirs) == 0 && fstat(descriptor_, &ours) == 0 &&
         theirs.st_dev == ours.st_dev && theirs.st_ino == ours.st_ino;
}

std::unique_ptr<Pool::Hold> Pool::Import(int descriptor) {
  const off_t index = lseek(descriptor, 0, SEEK_CUR);
  const int own = index >= 0 && index < kMostObjects ? Duplicate(descriptor) : -1;
  return own < 0 ? nullptr : std::unique_ptr<Hold>(new Hold(*this, own, index));
}

int Pool::ClaimFreeGpu() {
  int gpu = 0;
  while (gpu < kGpus && !SetLock(descriptor_, kFirstGpuByte + gpu, F_WRLCK)) ++gpu;
  return gpu;
}

CohortSwitchPool Pool::Read() {
  const Turn turn(*this);
  return shared_->counts;
}

void Pool::SetSlots(int slots) {
  const Turn turn(*this);
  shared_->counts.slots = slots;
}

void Pool::ResetPeak() {
  const Turn turn(*this);
  shared_->counts.peak_slots = shared_->counts.slots_in_use;
}

void Pool::NoteSkippedKernel() { ++shared_->skipped_kernels; }

void Pool::NoteRefusal(std::string_view why) {
  const Turn turn(*this);
  if (shared_->refusals++ > 0) return;
  why.copy(shared_->first_refusal.data(), shared_->first_refusal.size() - 1);
}

Pool::Incidents Pool::incidents() {
  const Turn turn(*this);
  return {shared_->skipped_kernels, shared_->refusals, shared_->first_refusal.data()};
}

}  // namespace cohort::tools::nvswitch
