#pragma once

#include <nccl.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "tests/sim/channel.h"
#include "tests/sim/driver.h"
#include "tests/sim/process.h"

// The device memory and multicast objects of the stand-in NCCL, all made through the driver's own
// entry points. Releases are explicit, because NCCL leaves some out.
namespace cohort::test::model {

// A handle and its mapping.
struct Buffer {
  // The model never touches NCCL's own buffers, so only a user's are `accessible`.
  CUresult Allocate(CUdevice device, size_t bytes, bool accessible = false);
  CUresult Map(CUdevice device, size_t bytes, bool accessible = false);
  CUresult Release();

  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  size_t size = 0;
  bool mapped = false;
};

class Nvls {
 public:
  struct Registration;

  Nvls(Channel& channel, CUdevice device) : channel_(channel), device_(device) {}

  // Across the nodes of a fabric, NCCL binds no registered buffer.
  void SpanNodes() { spans_nodes_ = true; }
  // Makes it use the parent's credits and data, if that has any. Comes before SetUp.
  void Borrow(const Nvls& parent);
  // `local` lists the ranks on this node. `transport` and `multimem` say whether collectives and
  // windows may use multicast.
  ncclResult_t SetUp(int rank, int size, std::vector<int> local, bool transport, bool multimem);
  bool in_use() const { return own_->credits.handle != 0; }
  size_t bytes() const;  // Of credits and data.
  // Whether NCCL tunes an all-reduce of this size to NVLS.
  bool Wins(size_t bytes) const;
  ncclResult_t BindData();
  ncclResult_t BindDataInInit();
  // For an all-reduce tuned to NVLS: binds its two buffers if they are registered or, in a capture,
  // can be. Whoever holds `used` keeps them registered.
  ncclResult_t BindBuffers(Range in, Range out, bool capturing,
                           std::vector<std::shared_ptr<Registration>>& used, bool& bound);

  void* Register(Range range);
  void Deregister(void* handle);
  ncclResult_t RegisterWindow(Range range, bool symmetric, ncclWindow_t* window);
  ncclResult_t DeregisterWindow(ncclWindow_t window);
  bool InWindow(Range range);
  void Free();

 private:
  // A multicast object, and memory that is bound to it.
  struct Multicast : Buffer {
    struct Slice {
      size_t offset;
      Buffer memory;
    };
    std::vector<Slice> slices;
  };
  // The objects that a family can share.
  struct Own {
    Multicast credits;  // From 2.32 it also holds the data and the registered buffers.
    Multicast data;
    bool data_bound = false;
    bool forgotten = false;
    size_t next_slice = 0;
    std::atomic<int> users = 1;
  };
  struct Window {
    CUmemGenericAllocationHandle memory = 0;
    Range symmetric;  // Empty where a window is no more than a registration.
    Range bound;      // In the windows' multicast object.
    std::shared_ptr<Registration> registration;
    Counted counted{"windows"};
  };

  ncclResult_t Create(Multicast& group, size_t size);
  ncclResult_t BindOwn(Multicast& group, size_t offset, size_t size);
  ncclResult_t BindRegistered(Range range, bool& bound);
  std::shared_ptr<Registration> Find(Range range, bool create);
  CUresult Release(Multicast& group) const;

  Channel& channel_;
  const CUdevice device_;
  int rank_ = 0;
  bool all_local_ = false;
  bool spans_nodes_ = false;
  std::vector<int> local_;
  bool transport_ = false;
  bool multimem_ = false;
  std::shared_ptr<Own> own_ = std::make_shared<Own>();
  Multicast for_windows_;
  size_t next_window_ = 0;

  std::mutex mutex_;  // For the registrations.
  std::vector<std::weak_ptr<Registration>> registrations_;
  std::map<void*, std::shared_ptr<Registration>> handles_;
  std::map<ncclWindow_t, Window> windows_;
};

}  // namespace cohort::test::model
