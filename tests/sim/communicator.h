#pragma once

#include <nccl.h>

#include <chrono>
#include <condition_variable>
#include <string>
#include <thread>

#include "tests/sim/channel.h"
#include "tests/sim/nvls.h"

// The stand-in NCCL's communicators, and the groups in which its calls run.
namespace cohort::test::model {

struct Communicator;

// library.cc

int Version();
// An integer from the environment, which NCCL remembers from its first reading.
int64_t Parameter(const char* name, int64_t fallback);
// Sets the text of ncclGetLastError.
ncclResult_t Warn(ncclResult_t result, const std::string& text);
std::string CudaErrorText(CUresult result);
ncclResult_t CheckCuda(CUresult result);
// Whether NCCL_ALGO rules NVLS out, or leaves nothing else.
bool NvlsIsExcluded();
bool NvlsIsForced();
// A communicator's hold on NCCL_NET_PLUGIN. Gives whether it runs on that network.
bool UseNetPlugin();
void DropNetPlugin();
inline ncclResult_t Admit(const char* symbol) { return static_cast<ncclResult_t>(Enter(symbol)); }
void StartProfiler(Communicator& self, int nodes);
void StopProfiler(const Communicator& self);

// communicator.cc

struct Config {
  bool blocking = true;
  std::string name;
  int nvls_host_mode = 0;
  bool split_share = false;
};

// A communicator and those that were split from it with splitShare. They have one abort flag, one
// proxy and one set of connections, all of which are the root's and go with the last of them.
struct Family {
  std::mutex mutex;
  std::vector<std::weak_ptr<Communicator>> members;
  int running = 1;  // That have not been finalized.
  int unfreed = 1;
};

class Background;

// What ncclRedOpCreatePreMulSum was given.
struct Factor {
  ncclDataType_t type;
  const void* on_device = nullptr;
  uint64_t on_host = 0;
};

struct Communicator {
  enum Ending { kLive, kDestroy, kAbort };

  Communicator(uint64_t id, int own_rank, int ranks, CUdevice own_device, Config options);

  void Abort();  // Raises the flag.
  ncclResult_t AsyncError();
  // Fails if the communicator cannot take a call now.
  ncclResult_t EnsureReady();
  // The first time, waits for all peers to do the same.
  ncclResult_t Connect();
  ncclResult_t AllocateBuffers();
  void WaitForKernels();
  Communicator& root() { return parent ? parent->root() : *this; }
  // Frees what a Destroy or Abort has queued.
  void Reclaim();

  const ncclComm_t handle = NewHandle<ncclComm_t>();
  const uint64_t key;
  const int rank;
  const int size;
  const CUdevice device;
  const Config config;
  Channel channel;
  Nvls nvls;

  std::shared_ptr<Communicator> parent;  // If it shares with that.
  Family family;                         // The root's counts.
  int splits = 0;
  std::atomic<bool> splitting = false;
  std::vector<int> local;  // The ranks on this node, or in its NVLink fabric.
  bool on_net_plugin = false;
  Buffer persistent;
  Buffer suspendable;
  std::map<uint64_t, int> shrinks;  // How many so far, by the ranks left out.
  std::map<int, Factor> factors;    // By their ncclRedOp_t.
  void* profiler_context = nullptr;
  int proxy_descriptor = -1;
  std::thread proxy;
  std::chrono::steady_clock::time_point started, stopped;
  std::optional<Counted> counted;

  std::atomic<bool> initialized = false, connected = false, suspended = false, finalized = false;
  std::atomic<bool> aborted = false, quiet = false, freeing = false;
  std::atomic<Ending> ending = kLive;
  std::atomic<int> callers = 0;
  std::atomic<ncclResult_t> state = ncclSuccess;  // Of a nonblocking communicator's last call.
  std::atomic<ncclResult_t> injected = ncclSuccess;
  std::atomic<uint64_t> kernels_fed = 0;
  bool kernel_failed = false;  // The peers are out of step from then on.

  std::mutex mutex;  // For what follows.
  std::condition_variable changed;
  uint64_t kernels_done = 0;
  int graphs = 0;
  std::shared_ptr<Background> background;
  std::weak_ptr<Communicator> child;  // While a shrink or a split makes it.
};

// A thread's stay in a call on a communicator, which must not be freed meanwhile.
class Visit {
 public:
  Visit(const char* symbol, ncclComm_t handle);
  ~Visit();
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

  // An injected fault, or that of a null handle.
  ncclResult_t error() const { return error_; }
  const std::shared_ptr<Communicator>& operator*() const { return communicator_; }
  Communicator* operator->() const { return communicator_.get(); }

 private:
  std::shared_ptr<Communicator> communicator_;
  ncclResult_t error_;
};

// collectives.cc

struct Operation {
  enum Kind { kAllReduce, kAllGather, kReduceScatter, kBroadcast, kReduce, kSend, kReceive };

  Kind kind;
  const void* in;
  void* out;
  size_t count;
  ncclDataType_t type;
  CUstream stream;
  int peer = 0;  // Or the root.
  ncclRedOp_t reduction = ncclSum;
  std::optional<Factor> factor = {};
};

// Makes the connections that the operations need, and gives the kernel that runs them. With
// `microseconds`, it gives an estimate of the last one's time instead.
ncclResult_t Prepare(const std::shared_ptr<Communicator>& communicator,
                     const std::vector<Operation>& operations, Node& kernel, float* microseconds);

// group.cc

// Gets the error that a fault has put into the group, if any, and fails with it.
using Job = std::function<ncclResult_t(ncclResult_t fault)>;

// The thread behind a nonblocking call.
class Background {
 public:
  Background(std::vector<std::weak_ptr<Communicator>> communicators, std::function<void()> body);
  ~Background() { Join(); }

  void Join();
  void AbortIfRunning();

 private:
  const std::vector<std::weak_ptr<Communicator>> communicators_;
  std::mutex mutex_;
  std::thread thread_;
};

// A call that can be grouped opens a group of its own, queues its work and ends the group. The
// outermost end runs the work.
void StartGroup();
bool InGroup();
ncclResult_t Queue(const std::shared_ptr<Communicator>& communicator, Job job);
ncclResult_t Queue(const std::shared_ptr<Communicator>& communicator, const Operation& operation);
void QueueReclaim(const std::shared_ptr<Communicator>& communicator);
// With `microseconds`, a blocking group does all but launch.
ncclResult_t EndGroup(ncclResult_t error, float* microseconds = nullptr);

}  // namespace cohort::test::model
