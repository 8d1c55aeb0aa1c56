// The life of a communicator: unique ids, init, split, shrink, suspend, finalize, destroy and
// abort.
#include "tests/sim/communicator.h"

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <set>
#include <utility>

#include "tests/sim/hooks.h"

namespace cohort::test::model {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kPersistentBytes = 2 * kGranularity;
constexpr size_t kConnectionBytes = 6 * kGranularity;
constexpr size_t kNvlsHostModeOffset = 112;  // In 2.32's ncclConfig_t.

// What a unique id names. Its maker holds a thread and a descriptor until all have checked in.
struct Meeting {
  std::atomic<uint32_t> arrivals;
  std::atomic<uint32_t> over;
};

struct Id {
  std::unique_ptr<Segment> segment;
  std::thread thread;
  int guests = 0;  // Inits in this process, which join the thread rather than let it detach.
};

struct Registry {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<Communicator>> communicators;
  std::map<uint64_t, Id> ids;
};

Registry& registry() { return Immortal<Registry>(); }

void End(Meeting& meeting) {
  meeting.over = 1;
  WakeAll(meeting.over);
}

void Host(uint64_t key, const Meeting* meeting, int descriptor, std::unique_ptr<Counted> counted) {
  while (meeting->over == 0) SleepOn(meeting->over, 0);
  const std::lock_guard lock(registry().mutex);
  const auto id = registry().ids.find(key);
  if (id != registry().ids.end() && id->second.guests == 0) {
    id->second.thread.detach();
    registry().ids.erase(id);
  }
  close(descriptor);
  counted.reset();
}

void ChangeGuests(uint64_t key, int change) {
  std::unique_lock lock(registry().mutex);
  const auto id = registry().ids.find(key);
  if (id == registry().ids.end()) return;
  id->second.guests += change;
  if (id->second.guests > 0 || id->second.segment->At<Meeting>(0)->over == 0) return;
  const auto taken = registry().ids.extract(id);
  lock.unlock();
  taken.mapped().thread.join();
}

ncclResult_t CheckIn(uint64_t key, int ranks) {
  const std::unique_ptr<Segment> segment = Segment::Open(key, 0);
  if (!segment || segment->At<Meeting>(0)->over) {
    return Warn(ncclSystemError, "Connection refused: the unique id is used up or was never made.");
  }
  Meeting& meeting = *segment->At<Meeting>(0);
  if (++meeting.arrivals == static_cast<uint32_t>(ranks)) End(meeting);
  return ncclSuccess;
}

// Checks in with the ids, and then learns each rank's host.
ncclResult_t Meet(Communicator& self, const std::vector<uint64_t>& ids,
                  std::vector<uint64_t>& hosts) {
  static const uint64_t host = Hash(std::getenv("NCCL_HOSTID") ? std::getenv("NCCL_HOSTID") : "");
  if (!self.channel.Join()) {
    return Warn(ncclInvalidUsage, "Ranks disagree on the size, or a rank has already checked in.");
  }
  ncclResult_t result = ncclSuccess;
  for (const uint64_t id : ids) ChangeGuests(id, +1);
  for (const uint64_t id : ids) result = result ? result : CheckIn(id, self.size);
  if (result == ncclSuccess) result = self.channel.Exchange(Hash("host"), host, hosts);
  for (const uint64_t id : ids) ChangeGuests(id, -1);
  return result;
}

// The first communicator that spans an NVLink fabric switches the whole process to fabric handles.
std::atomic<bool> uses_fabric_handles = false;

// Makes the ranks of one fabric count as one node's.
ncclResult_t JoinFabric(Communicator& self, std::vector<uint64_t>& hosts) {
  std::vector<uint64_t> cliques;
  SIM_TRY(self.channel.Exchange(Hash("clique"), Clique(), cliques));
  if (std::ranges::count(hosts, hosts[0]) == self.size || std::ranges::count(cliques, 0) > 0 ||
      std::ranges::count(cliques, Clique()) == 1 || Parameter("NCCL_MNNVL_ENABLE", 2) == 0) {
    return ncclSuccess;
  }
  hosts = cliques;
  uses_fabric_handles = true;
  self.nvls.SpanNodes();
  return ncclSuccess;
}

ncclResult_t SetUpNvls(Communicator& self, bool shares_gpu) {
  const int enable = Parameter("NCCL_NVLS_ENABLE", 2);
  if (shares_gpu && enable == 1) return Warn(ncclInvalidUsage, "NVLS needs a GPU for each rank.");
  const int local = self.local.size();
  const bool possible = (enable == 1 || (enable != 0 && HasMulticast())) && !shares_gpu &&
                        local >= (Version() >= 22807 ? 2 : 3);
  // Bits as in nvlsHostMode: 1 rules out the transport, 2 the windows. Any rank can set them.
  const int windows_off = Version() >= 22907 && local < 3 ? 2 : 0;
  std::vector<uint64_t> all;
  SIM_TRY(self.channel.Exchange(Hash("nvls"),
                                possible ? self.config.nvls_host_mode | windows_off : 3, all));
  uint64_t off = 0;
  for (const uint64_t bits : all) off |= bits;
  SIM_TRY(self.channel.Exchange(Hash("handle type"), uses_fabric_handles, all));
  for (const int peer : self.local) {
    if (off != 3 && all[peer] != all[self.rank]) return CheckCuda(CUDA_ERROR_INVALID_VALUE);
  }
  if (self.parent && self.parent->local.size() == self.local.size() && (off & 1) == 0) {
    self.nvls.Borrow(self.parent->nvls);
  }
  return self.nvls.SetUp(self.rank, self.size, self.local, (off & 1) == 0, (off & 2) == 0);
}

ncclResult_t StartProxy(Communicator& self) {
  self.proxy_descriptor = eventfd(0, EFD_CLOEXEC);
  if (self.proxy_descriptor < 0) return Warn(ncclSystemError, "Too many open files.");
  self.started = Clock::now();
  self.proxy = std::thread([descriptor = self.proxy_descriptor] {
    for (eventfd_t stop = 0; stop == 0;) eventfd_read(descriptor, &stop);
  });
  return ncclSuccess;
}

// An injected fault strikes once the ranks have met, as a failed allocation would.
ncclResult_t Initialize(Communicator& self, const std::vector<uint64_t>& ids, ncclResult_t fault) {
  std::vector<uint64_t> hosts, all;
  const ncclResult_t met = Meet(self, ids, hosts);
  SIM_TRY(fault ? fault : met);
  SIM_TRY(self.channel.Exchange(Hash("version"), Version(), all));
  if (std::ranges::count(all, Version()) != self.size) {
    return Warn(ncclInvalidUsage, "Mismatched NCCL version detected.");
  }
  SIM_TRY(self.channel.Exchange(Hash("gpu"), Mix(hosts[self.rank], WorldGpuOf(self.device)), all));
  const bool shares_gpu = std::ssize(std::set(all.begin(), all.end())) != self.size;
  if (shares_gpu && (Version() < 23003 || Parameter("NCCL_MULTI_RANK_GPU_ENABLE", 0) == 0)) {
    return Warn(ncclInvalidUsage, "Duplicate GPU detected: two ranks are on one CUDA device.");
  }
  SIM_TRY(JoinFabric(self, hosts));
  self.on_net_plugin = UseNetPlugin();
  for (int peer = 0; peer < self.size; ++peer) {
    if (hosts[peer] == hosts[self.rank]) self.local.push_back(peer);
  }
  if (std::ssize(self.local) < self.size) self.channel.UseNetwork();

  StartProfiler(self, std::set(hosts.begin(), hosts.end()).size());
  if (self.parent == nullptr) SIM_TRY(StartProxy(self));
  SIM_TRY(CheckCuda(self.persistent.Allocate(self.device, kPersistentBytes)));
  SIM_TRY(SetUpNvls(self, shares_gpu));
  if (Parameter("NCCL_RUNTIME_CONNECT", 1) == 0 || Parameter("NCCL_CUMEM_ENABLE", 1) == 0) {
    SIM_TRY(self.Connect());
    SIM_TRY(self.nvls.BindDataInInit());
  }
  SIM_TRY(self.channel.Step(Channel::kHost, Hash("ready")));
  self.initialized = true;
  return ncclSuccess;
}

ncclResult_t ReadConfig(const ncclConfig_t* given, Config& config) {
  if (given != nullptr) {
    if (given->magic != 0xcafebeef) return Warn(ncclInvalidArgument, "Config is not initialized.");
    for (const int count : {given->minCTAs, given->maxCTAs, given->nvlsCTAs}) {
      if (count != INT_MIN && count <= 0) return Warn(ncclInvalidArgument, "Invalid config CTAs.");
    }
    if (Version() < 23100 && given->minCTAs > given->maxCTAs) {
      return Warn(ncclInvalidArgument, "Invalid config min/max channels attribute value.");
    }
    config = {.blocking = given->blocking != 0, .name = given->commName ? given->commName : ""};
    config.split_share = given->splitShare == 1;
    if (Version() >= 23200 && given->size >= kNvlsHostModeOffset + sizeof(int)) {
      std::memcpy(&config.nvls_host_mode,
                  reinterpret_cast<const char*>(given) + kNvlsHostModeOffset, sizeof(int));
      config.nvls_host_mode &= 3;
    }
  }
  if (const int forced = Parameter("NCCL_COMM_BLOCKING", -1); forced >= 0) config.blocking = forced;
  return ncclSuccess;
}

void Publish(const std::shared_ptr<Communicator>& communicator, ncclComm_t* handle) {
  const std::lock_guard lock(registry().mutex);
  communicator->counted.emplace("communicators");
  registry().communicators[communicator->handle] = communicator;
  __atomic_store_n(handle, communicator->handle, __ATOMIC_RELEASE);
}

ncclResult_t InitRank(const char* symbol, ncclComm_t* handle, int size, int rank,
                      const ncclUniqueId* given_ids, int id_count, const ncclConfig_t* given) {
  const auto fault =
      static_cast<ncclResult_t>(Enter(symbol, given && given->commName ? given->commName : ""));
  StartGroup();
  return EndGroup([&] {
    const CUdevice device = StartRuntime();
    if (device < 0) return CheckCuda(CUDA_ERROR_NO_DEVICE);
    if (rank < 0 || rank >= size || id_count < 1 || id_count > size) {
      return Warn(ncclInvalidArgument, "Invalid rank or number of ids.");
    }
    Config config;
    SIM_TRY(ReadConfig(given, config));
    std::vector<uint64_t> ids(id_count);
    for (int i = 0; i < id_count; ++i) std::memcpy(&ids[i], &given_ids[i], sizeof(uint64_t));
    const auto self = std::make_shared<Communicator>(Mix(ids[0], 0), rank, size, device, config);
    SIM_TRY(Queue(self, [=](ncclResult_t group_fault) {
      return Initialize(*self, ids, fault ? fault : group_fault);
    }));
    Publish(self, handle);
    return ncclSuccess;
  }());
}

// The child's handle appears only at the end. Until then the parent's abort reaches it.
ncclResult_t Bear(Communicator& parent, const std::shared_ptr<Communicator>& child,
                  ncclComm_t* handle, ncclResult_t fault) {
  std::unique_lock lock(parent.mutex);
  parent.child = child;
  lock.unlock();
  if (parent.aborted) child->Abort();
  const ncclResult_t result = Initialize(*child, {}, fault);
  lock.lock();
  parent.child.reset();
  lock.unlock();
  if (!child->config.blocking) child->state = result;
  Publish(child, handle);
  return result;
}

ncclResult_t QueueShrink(const std::shared_ptr<Communicator>& parent, const int* excluded,
                         int count, ncclComm_t* handle, const ncclConfig_t* given) {
  Config config = parent->config;
  SIM_TRY(ReadConfig(given, config));
  uint64_t key = parent->key;
  for (int i = 0; i < count; ++i) key = Mix(key, excluded[i]);
  key = Mix(key, ++parent->shrinks[key]);
  const int before = std::lower_bound(excluded, excluded + count, parent->rank) - excluded;
  const auto child = std::make_shared<Communicator>(key, parent->rank - before,
                                                    parent->size - count, parent->device, config);
  return Queue(parent, [=](ncclResult_t fault) { return Bear(*parent, child, handle, fault); });
}

ncclResult_t Split(const std::shared_ptr<Communicator>& parent, int color, int key,
                   ncclComm_t* handle, const Config& config, ncclResult_t fault) {
  std::vector<uint64_t> colors, keys;
  ncclResult_t gathered = parent->channel.Exchange(Hash("color"), color, colors);
  if (gathered == ncclSuccess) gathered = parent->channel.Exchange(Hash("key"), key, keys);
  if (gathered != ncclSuccess && color == NCCL_SPLIT_NOCOLOR) {
    Misuse("a split failed on a rank without a color, where NCCL writes through a null pointer");
  }
  SIM_TRY(gathered);
  const uint64_t id = Mix(Mix(parent->key, ++parent->splits), color);
  if (color == NCCL_SPLIT_NOCOLOR) return fault;
  int size = 0;
  int rank = 0;
  for (int peer = 0; peer < parent->size; ++peer) {
    if (colors[peer] != colors[parent->rank]) continue;
    ++size;
    rank += std::pair(static_cast<int>(keys[peer]), peer) < std::pair(key, parent->rank);
  }
  const auto child = std::make_shared<Communicator>(id, rank, size, parent->device, config);
  if (parent->config.split_share) {
    child->parent = parent;
    Family& family = parent->root().family;
    const std::lock_guard lock(family.mutex);
    std::erase_if(family.members, [](const auto& member) { return member.expired(); });
    family.members.push_back(child);
    ++family.running;
    ++family.unfreed;
  }
  return Bear(*parent, child, handle, fault);
}

// Whether it was the last of its family to be counted down.
bool IsLast(Communicator& self, int Family::* count) {
  Family& family = self.root().family;
  const std::lock_guard lock(family.mutex);
  return --(family.*count) == 0;
}

// What Finalize does, and Destroy and Abort if it has not.
ncclResult_t Quiesce(Communicator& self) {
  if (self.quiet) return ncclSuccess;
  self.WaitForKernels();
  {
    std::unique_lock lock(self.mutex);
    self.changed.wait(lock, [&] { return self.graphs == 0; });  // Even when aborted.
  }
  if (Version() >= 23102 && self.initialized && !self.aborted) {
    self.channel.Announce(Channel::kAtBarrier);
    SIM_TRY(self.channel.Wait(Channel::kHost, [&] {
      return std::ranges::all_of(
          self.local, [&](int peer) { return self.channel.Announced(peer, Channel::kAtBarrier); });
    }));
  }
  self.quiet = true;
  if (self.parent != nullptr) self.channel.Announce(Channel::kDisconnected);
  if (!IsLast(self, &Family::running)) return ncclSuccess;
  self.root().channel.Announce(Channel::kDisconnected);
  self.root().stopped = Clock::now();
  return ncclSuccess;
}

// The proxy lives until the peers on this node that fetched something from it have hung up, and
// then until its next tick.
void JoinProxy(Communicator& self) {
  if (!self.proxy.joinable()) return;
  if (self.aborted && Parameter("NCCL_CUMEM_ENABLE", 1) == 0) self.channel.Resume();
  const bool serves = self.connected || self.suspendable.handle != 0 ||
                      (self.nvls.in_use() && self.rank == self.local[0]);
  for (const int peer : self.local) {
    if (!serves) break;
    self.channel.Wait(
        Channel::kHost, [&] { return self.channel.Announced(peer, Channel::kDisconnected); },
        [&](bool probe) { return self.channel.IsLost(peer, probe); });
  }
  static const std::chrono::milliseconds tick(Setting("SIM_TEARDOWN_MS", 0));
  if (tick.count() > 0) {
    std::this_thread::sleep_until(self.started + ((self.stopped - self.started) / tick + 1) * tick);
  }
  eventfd_write(self.proxy_descriptor, 1);
  self.proxy.join();
  close(self.proxy_descriptor);
}

void RequireNoCallers(const Communicator& self, int allowed) {
  if (self.callers <= allowed) return;
  Misuse("freeing communicator \"" + self.config.name +
         "\" while another thread is inside a call on it");
}

// Starts a Destroy or an Abort, of which a communicator gets one.
void BeginEnd(Communicator& self, Communicator::Ending ending) {
  const Communicator::Ending earlier = self.ending.exchange(ending);
  if (earlier == Communicator::kLive) return;
  const auto name = [](Communicator::Ending which) -> std::string {
    return which == Communicator::kAbort ? "ncclCommAbort" : "ncclCommDestroy";
  };
  Misuse(name(ending) + " of \"" + self.config.name + "\" after " + name(earlier) + " has begun");
}

// A call that is one job on a communicator.
ncclResult_t Submit(const char* symbol, ncclComm_t handle,
                    const std::function<ncclResult_t(Communicator&)>& body) {
  const Visit self(symbol, handle);
  StartGroup();
  return EndGroup([&] {
    SIM_TRY(self.error());
    SIM_TRY(self->EnsureReady());
    return Queue(*self, [body, raw = (*self).get()](ncclResult_t f) { return f ? f : body(*raw); });
  }());
}

ncclResult_t SetSuspended(const char* symbol, ncclComm_t handle, bool suspend) {
  return Submit(symbol, handle, [suspend](Communicator& self) {
    if (self.parent || self.config.split_share) {
      return Warn(ncclInvalidUsage, "Suspend is not supported with shared resources.");
    }
    if (self.suspended == suspend) {
      return Warn(ncclInvalidUsage, suspend ? "Already suspended." : "Not suspended.");
    }
    self.WaitForKernels();
    SIM_TRY(self.channel.Step(Channel::kHost, Hash("suspend") + suspend));
    const size_t size = self.suspendable.size;
    if (size != 0) {
      SIM_TRY(CheckCuda(suspend ? self.suspendable.Release()
                                : self.suspendable.Allocate(self.device, size)));
    }
    self.suspendable.size = size;
    self.suspended = suspend;
    return ncclSuccess;
  });
}

ncclResult_t Ask(const char* symbol, ncclComm_t handle, const int Communicator::* field, int* out) {
  const Visit self(symbol, handle);
  SIM_TRY(self.error());
  if (!self->aborted) SIM_TRY(self->EnsureReady());
  *out = (**self).*field;
  return ncclSuccess;
}

}  // namespace

Communicator::Communicator(uint64_t id, int own_rank, int ranks, CUdevice own_device,
                           Config options)
    : key(id),
      rank(own_rank),
      size(ranks),
      device(own_device),
      config(std::move(options)),
      channel(id, own_rank, ranks),
      nvls(channel, own_device) {}

void Communicator::Abort() {
  if (aborted.exchange(true)) return;
  channel.Stop();
  std::unique_lock lock(mutex);
  std::vector<std::weak_ptr<Communicator>> kin = {child, parent};
  lock.unlock();
  {
    const std::lock_guard family_lock(family.mutex);
    kin.insert(kin.end(), family.members.begin(), family.members.end());
  }
  for (const auto& each : kin) {
    if (const std::shared_ptr<Communicator> one = each.lock()) one->Abort();
  }
}

ncclResult_t Communicator::AsyncError() {
  SIM_TRY(injected.load());
  SIM_TRY(state.load());
  return channel.remote_error() ? ncclRemoteError : ncclSuccess;
}

ncclResult_t Communicator::EnsureReady() {
  if (aborted) return ncclInternalError;
  const ncclResult_t error = AsyncError();
  if (error == ncclSuccess && initialized) return ncclSuccess;
  return Warn(error == ncclSuccess || error == ncclInProgress ? ncclInvalidArgument : error,
              "Attempt to use communicator before the previous operation returned ncclSuccess");
}

ncclResult_t Communicator::AllocateBuffers() {
  Communicator& owner = root();
  const std::lock_guard lock(owner.family.mutex);
  if (owner.suspendable.handle != 0) return ncclSuccess;
  return CheckCuda(owner.suspendable.Allocate(device, kConnectionBytes));
}

ncclResult_t Communicator::Connect() {
  if (connected || size == 1) return ncclSuccess;
  SIM_TRY(AllocateBuffers());
  SIM_TRY(channel.Step(Channel::kHost, Hash("connect")));
  connected = true;
  return ncclSuccess;
}

void Communicator::WaitForKernels() {
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return kernels_done == kernels_fed; });
}

// As in NCCL, a release that fails in here goes unreported.
void Communicator::Reclaim() {
  std::unique_lock lock(registry().mutex);
  freeing = true;
  RequireNoCallers(*this, 0);
  lock.unlock();
  if (background) background->Join();
  background = nullptr;
  Quiesce(*this);
  const bool last = IsLast(*this, &Family::unfreed);
  if (last) JoinProxy(root());
  if (last || parent != nullptr) channel.Announce(Channel::kGone);
  if (last && parent != nullptr) root().channel.Announce(Channel::kGone);
  // Freeing stops at the first peer's buffer that a suspend has unmapped.
  if (!suspended || !connected || local.size() == 1) nvls.Free();
  if (last) root().suspendable.Release();
  persistent.Release();
  if (on_net_plugin) DropNetPlugin();
  StopProfiler(*this);
  lock.lock();
  counted.reset();
  registry().communicators.erase(handle);
}

Visit::Visit(const char* symbol, ncclComm_t handle) {
  if (handle != nullptr) {
    const std::lock_guard lock(registry().mutex);
    const auto found = registry().communicators.find(handle);
    if (found == registry().communicators.end()) {
      Misuse(std::string(symbol) + " on a communicator that is already destroyed or aborted");
    }
    communicator_ = found->second;
    if (communicator_->freeing) {
      Misuse(std::string(symbol) + " on \"" + communicator_->config.name +
             "\", whose destroy or abort has begun to free it");
    }
    ++communicator_->callers;
  }
  error_ = static_cast<ncclResult_t>(Enter(symbol, handle ? communicator_->config.name : ""));
  if (!error_ && !handle) error_ = ncclInvalidArgument;
}

Visit::~Visit() {
  if (communicator_) --communicator_->callers;
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  SIM_TRY(Admit(__func__));
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  const int descriptor = eventfd(0, EFD_CLOEXEC);
  if (descriptor < 0) return Warn(ncclSystemError, "Too many open files.");
  const uint64_t key = Mix(UniqueNumber(), 0);
  std::memcpy(std::memset(id, 0, sizeof(*id)), &key, sizeof(key));
  const std::lock_guard lock(registry().mutex);
  Id& made = registry().ids[key];
  made.segment = Segment::Open(key, sizeof(Meeting));
  made.thread = std::thread(Host, key, made.segment->At<Meeting>(0), descriptor,
                            std::make_unique<Counted>("ids"));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return InitRank(__func__, comm, ranks, rank, &id, 1, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return InitRank(__func__, comm, ranks, rank, ids, id_count, config);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* given) {
  const Visit self(__func__, comm);
  StartGroup();
  return EndGroup([&] {
    SIM_TRY(self->EnsureReady());
    Config config = self->config;
    SIM_TRY(ReadConfig(given, config));
    __atomic_store_n(child, nullptr, __ATOMIC_RELEASE);
    if (self->splitting.exchange(true))
      Misuse("two splits of \"" + self->config.name + "\" overlap");
    return Queue(*self, [=, parent = *self, fault = self.error()](ncclResult_t group_fault) {
      const ncclResult_t result =
          Split(parent, color, key, child, config, fault ? fault : group_fault);
      parent->splitting = false;
      return result;
    });
  }());
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                            ncclConfig_t* config, int flags) {
  const Visit self(__func__, comm);
  StartGroup();
  return EndGroup([&] {
    SIM_TRY(self.error());
    if (count > 0) std::sort(excluded, excluded + count);
    if (count <= 0 || excluded[0] < 0 || excluded[count - 1] >= self->size ||
        std::binary_search(excluded, excluded + count, self->rank)) {
      return Warn(ncclInvalidArgument, "Invalid list of ranks to exclude.");
    }
    if (flags & NCCL_SHRINK_ABORT) {
      self->channel.Stop();
      self->WaitForKernels();
      self->channel.Resume();
    }
    SIM_TRY(self->EnsureReady());
    __atomic_store_n(child, nullptr, __ATOMIC_RELEASE);
    return QueueShrink(*self, excluded, count, child, config);
  }());
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (comm == nullptr) return Admit(__func__);
  const Visit self(__func__, comm);
  StartGroup();
  return EndGroup([&] {
    SIM_TRY(self.error());
    SIM_TRY(self->EnsureReady());
    if (self->finalized.exchange(true)) return ncclInvalidArgument;
    return Queue(*self, [raw = (*self).get()](ncclResult_t f) { return f ? f : Quiesce(*raw); });
  }());
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return Admit(__func__);
  {
    const Visit self(__func__, comm);
    SIM_TRY(self.error());
    StartGroup();
    if (const ncclResult_t error = self->aborted ? ncclSuccess : self->AsyncError()) {
      if (Version() < 22707) EndGroup(ncclSuccess);  // Else it stays open.
      return error == ncclInProgress ? ncclInvalidArgument : error;
    }
    BeginEnd(**self, Communicator::kDestroy);
    QueueReclaim(*self);
  }
  return EndGroup(ncclSuccess);
}

// The flag goes up at once. Memory is freed when the outermost group ends.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return Admit(__func__);
  {
    const Visit self(__func__, comm);
    SIM_TRY(self.error());
    BeginEnd(**self, Communicator::kAbort);
    if (!InGroup()) RequireNoCallers(**self, 1);
    std::unique_lock lock(self->mutex);
    const std::shared_ptr<Background> background = self->background;
    lock.unlock();
    if (background && self->state == ncclInProgress) background->AbortIfRunning();
    self->Abort();
    if (background) background->Join();
    StartGroup();
    QueueReclaim(*self);
  }
  return EndGroup(ncclSuccess);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const Visit self(__func__, comm);
  SIM_TRY(self.error());
  std::unique_lock lock(self->mutex);
  const std::shared_ptr<Background> background = self->background;
  lock.unlock();
  const bool over = self->state != ncclInProgress;
  *error = self->AsyncError();
  if (background && over) background->Join();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* count) {
  return Ask(__func__, comm, &Communicator::size, count);
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  return Ask(__func__, comm, &Communicator::rank, rank);
}

ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device) {
  return Ask(__func__, comm, &Communicator::device, device);
}

ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buffer, size_t size, void** handle) {
  const Visit self(__func__, comm);
  SIM_TRY(self.error());
  StartRuntime();
  *handle = self->nvls.Register({reinterpret_cast<CUdeviceptr>(buffer), size});
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle) {
  const Visit self(__func__, comm);
  SIM_TRY(self.error());
  StartRuntime();
  if (handle != nullptr) self->nvls.Deregister(handle);
  return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t size,
                                    ncclWindow_t* window, int flags) {
  *window = nullptr;
  return Submit(__func__, comm, [=](Communicator& self) {
    return self.nvls.RegisterWindow({reinterpret_cast<CUdeviceptr>(buffer), size},
                                    flags & NCCL_WIN_COLL_SYMMETRIC, window);
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  const Visit self(__func__, comm);
  SIM_TRY(self.error());
  const InsideNccl inside;
  StartRuntime();
  return window ? self->nvls.DeregisterWindow(window) : ncclSuccess;
}

// Headers declare these three only from 2.29.7, so they go by other names in here.
ncclResult_t Suspend(ncclComm_t comm, int flags) __asm__("ncclCommSuspend");
ncclResult_t Resume(ncclComm_t comm) __asm__("ncclCommResume");
ncclResult_t MemStats(ncclComm_t comm, int which, uint64_t* value) __asm__("ncclCommMemStats");

ncclResult_t Suspend(ncclComm_t comm, int /*flags*/) {
  return Version() < 22907 ? ncclInvalidUsage : SetSuspended("ncclCommSuspend", comm, true);
}

ncclResult_t Resume(ncclComm_t comm) {
  return Version() < 22907 ? ncclInvalidUsage : SetSuspended("ncclCommResume", comm, false);
}

ncclResult_t MemStats(ncclComm_t comm, int which, uint64_t* value) {
  if (Version() < 22907) return ncclInvalidUsage;
  const Visit self("ncclCommMemStats", comm);
  SIM_TRY(self.error());
  const size_t suspendable = self->suspendable.size;
  const size_t persistent = self->persistent.size + self->nvls.bytes();
  const uint64_t values[] = {suspendable, self->suspended, persistent, suspendable + persistent};
  if (which < 0 || which >= std::ssize(values)) return ncclInvalidArgument;
  *value = values[which];
  return ncclSuccess;
}

bool simInjectAsyncError(void* handle, const char* name, int error) {
  const std::lock_guard lock(registry().mutex);
  bool found = false;
  for (const auto& [each, communicator] : registry().communicators) {
    if (name ? communicator->config.name != name : each != handle) continue;
    communicator->injected = static_cast<ncclResult_t>(error);
    found = true;
  }
  return found;
}

void simStopCommunicators() {
  const std::lock_guard lock(registry().mutex);
  for (const auto& [handle, communicator] : registry().communicators) {
    communicator->channel.SetDeaf(false);
    communicator->Abort();
    communicator->channel.Ring();
    communicator->channel.Announce(Channel::kDisconnected);
  }
}

void simForgetIds() {
  std::vector<uint64_t> keys;
  std::unique_lock lock(registry().mutex);
  for (auto& [key, id] : registry().ids) {
    ++id.guests;
    End(*id.segment->At<Meeting>(0));
    keys.push_back(key);
  }
  lock.unlock();
  for (const uint64_t key : keys) ChangeGuests(key, -1);
}

}  // extern "C"
}  // namespace cohort::test::model
