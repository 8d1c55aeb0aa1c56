#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

// What all processes of one simulation share: a table in the folder $SIM_STATE of the memory and
// multicast objects on every node, and of who holds each. What a dead process held is taken back.
namespace cohort::test::model {

inline constexpr int kMaxGpus = 64;  // On a node.
inline constexpr int kMaxMulticastDevices = 72;

uint64_t Hash(std::string_view text);
uint64_t Mix(uint64_t a, uint64_t b);

// A number for the GPU at this index of this process's node, unique in the simulation.
int WorldGpu(int index);
size_t GpuBytes();
size_t GpuBytesInUse(int world_gpu);

// A number that no other process or call gets.
uint64_t UniqueNumber();
uint64_t ThisProcess();
bool IsAlive(uint64_t process);

// Sleeps while a word in shared memory has the value seen. False if the time ran out.
bool SleepOn(const std::atomic<uint32_t>& word, uint32_t seen, int milliseconds = -1);
void WakeAll(const std::atomic<uint32_t>& word);

struct Object {
  enum Kind { kMemory, kMulticast, kBinding, kSegment };

  Kind kind = kMemory;
  size_t size = 0;
  int gpu = -1;               // Memory and bindings.
  uint64_t handle_types = 0;  // Memory and multicast objects.
  uint32_t devices = 0;       // Multicast objects.
  uint64_t key = 0;           // A segment's name, or a binding's multicast object.
  size_t offset = 0;          // A binding's, in the multicast object,
  uint64_t memory = 0;        // and what it binds.
  size_t memory_offset = 0;
};

// This process's reference on an object, which dies with the last reference and exported
// descriptor in any process. The factories give null if there is no such object, or no room.
class Hold {
 public:
  static std::unique_ptr<Hold> Create(const Object& object);
  static std::unique_ptr<Hold> Find(uint64_t id);
  // The segment of this name, which is made with the given size unless that is 0.
  static std::unique_ptr<Hold> Segment(uint64_t key, size_t size);
  static std::unique_ptr<Hold> Import(int descriptor);
  ~Hold();
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  uint64_t id() const { return id_; }
  const Object& object() const;

  // Maps the object's bytes, at `address` unless that is null.
  void* Map(void* address, size_t size, int protection) const;
  int Export() const;

  // For multicast objects.
  bool AddDevice(int world_gpu) const;
  bool HasDevice(int world_gpu) const;
  void WaitForAllDevices() const;
  bool TakeSlot() const;  // True at once if it has one.
  // Writes to all memory that is bound in this range.
  void Broadcast(size_t offset, const void* data, size_t size) const;

 private:
  explicit Hold(uint64_t id);  // With the table locked.
  int Open() const;

  const uint64_t id_;
};

}  // namespace cohort::test::model
