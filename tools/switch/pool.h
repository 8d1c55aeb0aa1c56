#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "tools/switch/control.h"
#include "tools/switch/node.h"

namespace cohort::tools::nvswitch {

// The node's multicast objects and slots, in a file that all of its processes map. Thread-safe.
//
// An object is an open description of that file which holds a lock on the object's byte. Handles,
// mappings and exported descriptors all share the description. So the kernel ends the object when
// the last of them is gone, in whichever process and even after a crash, as the driver would.
class Pool {
 public:
  static constexpr int kMostObjects = 4096;

  // One handle's share of an object. The pool must outlive it.
  class Hold {
   public:
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold();

    int index() const { return index_; }
    size_t size() const;
    unsigned long long handle_types() const;

    // A new descriptor for Import, or -1.
    int Export() const;
    // False if the object has all its devices.
    bool AddDevice();
    // Without a time limit, like the driver.
    void AwaitDevices() const;
    // Whether the object has a slot. The first call decides for all members.
    bool TakeSlot(bool by_nccl);

   private:
    friend class Pool;
    Hold(Pool& pool, int descriptor, int index);

    Pool& pool_;
    const int descriptor_;
    const int index_;
  };

  // What the guard and the other checks did, for the summary.
  struct Incidents {
    int skipped_kernels = 0;
    int refusals = 0;
    std::string first_refusal;
  };

  // Both give null on failure, and set errno.
  static std::unique_ptr<Pool> Create(const std::string& path, const NodeSettings& settings);
  static std::unique_ptr<Pool> Open(const std::string& path);
  ~Pool();

  const NodeSettings& settings() const;

  // Null if there are too many objects, or no descriptor is to be had.
  std::unique_ptr<Hold> NewObject(unsigned devices, size_t size, unsigned long long handle_types);
  // Whether the descriptor came from Export, in any process.
  bool IsObject(int descriptor) const;
  // Null if no descriptor is to be had.
  std::unique_ptr<Hold> Import(int descriptor);

  // The first GPU that no living process has claimed, or kGpus.
  int ClaimFreeGpu();

  CohortSwitchPool Read();
  void SetSlots(int slots);
  void ResetPeak();

  void NoteSkippedKernel();
  void NoteRefusal(std::string_view why);
  Incidents incidents();

 private:
  struct Shared;
  class Turn;

  Pool(std::string path, int descriptor, Shared* shared);
  static std::unique_ptr<Pool> Map(const std::string& path, int flags);

  const std::string path_;
  const int descriptor_;
  Shared* const shared_;
  std::mutex mutex_;  // File locks do not keep one process's threads apart.
};

}  // namespace cohort::tools::nvswitch
