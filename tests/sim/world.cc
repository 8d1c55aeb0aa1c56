#include "tests/sim/world.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "tests/sim/hooks.h"
#include "tests/sim/process.h"

namespace cohort::test::model {
namespace {

constexpr int kMaxProcesses = 512;  // At one time.
constexpr int kMaxObjects = 1 << 16;

struct Entry {
  uint64_t id;  // 0 while free. Set last, so that a process killed halfway leaves nothing.
  Object object;
  std::bitset<kMaxProcesses> holders;
  std::atomic<bool> has_file;
  int slot_node;  // -1 without a slot.
  std::atomic<uint32_t> added;
  uint16_t gpus[kMaxMulticastDevices];
};

struct Table {
  std::atomic<uint32_t> owner;  // The process that has the table locked, or 0.
  std::atomic<uint32_t> waiters;
  std::atomic<uint64_t> serial;
  int entries_used;
  struct {
    uint64_t id;
    int node;
  } processes[kMaxProcesses];
  struct {
    uint64_t name;
    int slots;
    int peak;
  } nodes[kMaxProcesses];
  Entry entries[kMaxObjects];
};

[[noreturn]] void Broken(const std::string& what) {
  BadSetting("cannot " + what + ": " + std::strerror(errno));
}

// A process lives while it holds the lock on the byte of the table's file that its id names.
struct flock LifeLock(uint64_t process) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_start = process;
  lock.l_len = 1;
  return lock;
}

// False for a process that is dead, or stopped by a signal.
bool IsRunning(uint32_t pid) {
  char status[512] = {};
  const int file = open(("/proc/" + std::to_string(pid) + "/stat").c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return errno != ENOENT && errno != ESRCH;
  const bool known = read(file, status, sizeof(status) - 1) > 0;
  close(file);
  const char* name_end = known ? std::strrchr(status, ')') : nullptr;
  return name_end != nullptr && name_end[2] != 'T' && name_end[2] != 'Z';
}

struct World {
  World();

  // The lock is taken away from an owner that was killed or frozen, which a mutex cannot do.
  void lock() {
    mutex.lock();
    for (uint32_t owner = 0; !table->owner.compare_exchange_strong(owner, pid);) {
      if (owner == 0) continue;
      ++table->waiters;
      if (SleepOn(table->owner, owner, 20) || IsRunning(owner)) owner = 0;
      --table->waiters;
    }
  }

  void unlock() {
    uint32_t self = pid;
    table->owner.compare_exchange_strong(self, 0);
    if (table->waiters > 0) syscall(SYS_futex, &table->owner, FUTEX_WAKE, 1);
    mutex.unlock();
  }

  std::span<Entry> entries() { return {table->entries, static_cast<size_t>(table->entries_used)}; }
  Entry& entry(uint64_t id) { return table->entries[id % kMaxObjects]; }
  std::string Path(uint64_t id) const { return folder + "/" + std::to_string(id); }
  auto& this_node() { return table->nodes[node]; }

  bool Alive(uint64_t other) const {
    struct flock life = LifeLock(other);
    return other == process || (fcntl(file, F_GETLK, &life) == 0 && life.l_type != F_UNLCK);
  }

  // Frees an entry that nobody holds. Exported descriptors hold a shared lock on its file.
  void Collect(Entry& unused) const {
    const uint64_t id = unused.id;
    if (id == 0 || unused.holders.any()) return;
    if (unused.has_file) {
      const int probe = open(Path(id).c_str(), O_RDONLY | O_CLOEXEC);
      const bool exported = probe >= 0 && flock(probe, LOCK_EX | LOCK_NB) != 0;
      if (probe >= 0) close(probe);
      if (exported) return;
      unlink(Path(id).c_str());
    }
    if (unused.id == id) unused.id = 0;  // Unless we were frozen meanwhile and lost the lock.
  }

  void Sweep() {
    for (int i = 0; i < kMaxProcesses; ++i) {
      if (table->processes[i].id == 0 || Alive(table->processes[i].id)) continue;
      for (Entry& held : entries()) held.holders.reset(i);
      table->processes[i].id = 0;
    }
    for (Entry& each : entries()) Collect(each);
  }

  int SlotsInUse() {
    Sweep();
    return std::ranges::count_if(entries(), [&](Entry& e) { return e.id && e.slot_node == node; });
  }

  size_t BytesInUse(int gpu) {
    size_t bytes = 0;
    for (const Entry& e : entries()) {
      if (e.id && e.object.kind == Object::kMemory && e.object.gpu == gpu) bytes += e.object.size;
    }
    return bytes;
  }

  uint64_t Add(const Object& object) {
    int place = 0;
    while (place < table->entries_used && table->entries[place].id != 0) ++place;
    if (place == kMaxObjects) return 0;
    table->entries_used = std::max(table->entries_used, place + 1);
    Entry& added = table->entries[place];
    added.object = object;
    added.holders.reset();
    added.slot_node = -1;
    added.has_file = false;
    added.added = 0;
    return added.id = ++table->serial * kMaxObjects + place;
  }

  void Join();

  const uint32_t pid = getpid();
  std::mutex mutex;  // Among this process's threads.
  std::string folder;
  int file = -1;
  Table* table = nullptr;
  uint64_t process = 0;
  int index = 0;
  int node = 0;
  std::map<uint64_t, int> references;  // This process's.
};

World::World() {
  const char* state = std::getenv("SIM_STATE");
  if (state == nullptr) BadSetting("SIM_STATE is not set; start the job through simulate.sh");
  folder = state;
  file = open((folder + "/table").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, sizeof(Table)) != 0) Broken("make a file in " + folder);
  void* shared = mmap(nullptr, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (shared == MAP_FAILED) Broken("map the table in " + folder);
  table = static_cast<Table*>(shared);
  Join();
}

void World::Join() {
  process = ++table->serial;
  struct flock life = LifeLock(process);
  if (fcntl(file, F_SETLK, &life) != 0) Broken("lock the table in " + folder);
  const char* host = std::getenv("NCCL_HOSTID");
  const uint64_t name = Hash(host ? host : "") | 1;

  const std::lock_guard guard(*this);
  Sweep();
  while (index < kMaxProcesses && table->processes[index].id != 0) ++index;
  while (node < kMaxProcesses && table->nodes[node].name && table->nodes[node].name != name) ++node;
  if (std::max(index, node) == kMaxProcesses) BadSetting("more than 512 processes or nodes");
  if (std::ranges::none_of(table->processes, [&](auto& p) { return p.id && p.node == node; })) {
    this_node() = {name, static_cast<int>(Setting("SIM_NVLS_SLOTS", 128)), 0};
  }
  table->processes[index] = {process, node};
}

World& world() { return Immortal<World>(); }

}  // namespace

uint64_t Hash(std::string_view text) { return std::hash<std::string_view>()(text); }

uint64_t Mix(uint64_t a, uint64_t b) {
  const uint64_t both[] = {a, b};
  return Hash({reinterpret_cast<const char*>(both), sizeof(both)});
}

int WorldGpu(int index) { return world().node * kMaxGpus + index; }

size_t GpuBytes() {
  static const size_t bytes = Setting("SIM_GPU_MIB", 80 << 10) << 20;
  return bytes;
}

size_t GpuBytesInUse(int world_gpu) {
  const std::lock_guard lock(world());
  world().Sweep();
  return world().BytesInUse(world_gpu);
}

uint64_t UniqueNumber() { return ++world().table->serial; }
uint64_t ThisProcess() { return world().process; }
bool IsAlive(uint64_t process) { return world().Alive(process); }

bool SleepOn(const std::atomic<uint32_t>& word, uint32_t seen, int milliseconds) {
  const timespec limit = {milliseconds / 1000, milliseconds % 1000 * 1'000'000L};
  return syscall(SYS_futex, &word, FUTEX_WAIT, seen, milliseconds < 0 ? nullptr : &limit) == 0 ||
         errno == EAGAIN;
}

void WakeAll(const std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }

Hold::Hold(uint64_t id) : id_(id) {
  ++world().references[id];
  world().entry(id).holders.set(world().index);
}

Hold::~Hold() {
  const std::lock_guard lock(world());
  if (--world().references[id_] > 0) return;
  world().references.erase(id_);
  world().entry(id_).holders.reset(world().index);
  world().Collect(world().entry(id_));
}

std::unique_ptr<Hold> Hold::Create(const Object& object) {
  const std::lock_guard lock(world());
  const auto fits = [&] {
    return object.size <= GpuBytes() && world().BytesInUse(object.gpu) + object.size <= GpuBytes();
  };
  if (object.kind == Object::kMemory && !fits()) {
    world().Sweep();
    if (!fits()) return nullptr;
  }
  const uint64_t id = world().Add(object);
  return std::unique_ptr<Hold>(id ? new Hold(id) : nullptr);
}

std::unique_ptr<Hold> Hold::Find(uint64_t id) {
  const std::lock_guard lock(world());
  return std::unique_ptr<Hold>(id && world().entry(id).id == id ? new Hold(id) : nullptr);
}

std::unique_ptr<Hold> Hold::Segment(uint64_t key, size_t size) {
  const std::lock_guard lock(world());
  uint64_t id = 0;
  for (const Entry& e : world().entries()) {
    if (e.id && e.object.kind == Object::kSegment && e.object.key == key) id = e.id;
  }
  if (id == 0 && size != 0) id = world().Add({.kind = Object::kSegment, .size = size, .key = key});
  return std::unique_ptr<Hold>(id ? new Hold(id) : nullptr);
}

std::unique_ptr<Hold> Hold::Import(int descriptor) {
  char path[PATH_MAX] = {};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  if (readlink(link.c_str(), path, sizeof(path) - 1) < 0) return nullptr;
  const char* name = std::strrchr(path, '/');
  return name ? Find(std::strtoull(name + 1, nullptr, 10)) : nullptr;
}

const Object& Hold::object() const { return world().entry(id_).object; }

int Hold::Open() const {
  world().entry(id_).has_file = true;
  const int file = open(world().Path(id_).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, object().size) != 0) Broken("make a file in " + world().folder);
  return file;
}

void* Hold::Map(void* address, size_t size, int protection) const {
  const int file = Open();
  void* mapped = mmap(address, size, protection, MAP_SHARED | (address ? MAP_FIXED : 0), file, 0);
  if (mapped == MAP_FAILED) Broken("map shared memory");
  close(file);
  return mapped;
}

int Hold::Export() const {
  const int file = Open();
  flock(file, LOCK_SH);
  return file;
}

bool Hold::AddDevice(int world_gpu) const {
  const std::lock_guard lock(world());
  Entry& entry = world().entry(id_);
  if (entry.added == entry.object.devices || HasDevice(world_gpu)) return false;
  entry.gpus[entry.added] = world_gpu;
  if (++entry.added == entry.object.devices) WakeAll(entry.added);
  return true;
}

bool Hold::HasDevice(int world_gpu) const {
  const Entry& entry = world().entry(id_);
  return std::count(entry.gpus, entry.gpus + entry.added, world_gpu) != 0;
}

void Hold::WaitForAllDevices() const {
  const Entry& entry = world().entry(id_);
  for (uint32_t seen; (seen = entry.added) < entry.object.devices;) SleepOn(entry.added, seen);
}

bool Hold::TakeSlot() const {
  const std::lock_guard lock(world());
  Entry& entry = world().entry(id_);
  if (entry.slot_node >= 0) return true;
  const int in_use = world().SlotsInUse();
  if (in_use >= world().this_node().slots) return false;
  entry.slot_node = world().node;
  world().this_node().peak = std::max(world().this_node().peak, in_use + 1);
  return true;
}

void Hold::Broadcast(size_t offset, const void* data, size_t size) const {
  std::vector<Object> bindings;
  {
    const std::lock_guard lock(world());
    for (const Entry& e : world().entries()) {
      if (e.id && e.object.kind == Object::kBinding && e.object.key == id_) {
        bindings.push_back(e.object);
      }
    }
  }
  for (const Object& binding : bindings) {
    const size_t begin = std::max(offset, binding.offset);
    const size_t end = std::min(offset + size, binding.offset + binding.size);
    const std::unique_ptr<Hold> memory = Find(binding.memory);
    if (begin >= end || !memory) continue;
    const int file = memory->Open();
    if (pwrite(file, static_cast<const char*>(data) + (begin - offset), end - begin,
               binding.memory_offset + (begin - binding.offset)) < 0) {
      Broken("write shared memory");
    }
    close(file);
  }
}

extern "C" {

int simSlotsInUse() {
  const std::lock_guard lock(world());
  return world().SlotsInUse();
}

int simPeakSlots() {
  const std::lock_guard lock(world());
  return world().this_node().peak;
}

void simResetPeak() {
  const std::lock_guard lock(world());
  world().this_node().peak = world().SlotsInUse();
}

void simSetSlots(int slots) {
  const std::lock_guard lock(world());
  world().this_node().slots = slots;
}

}  // extern "C"
}  // namespace cohort::test::model
