#include "nvls/symmetric.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <optional>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/mutex.h"
#include "nvls/capability.h"
#include "nvls/descriptor_channel.h"
#include "nvls/holdings.h"

namespace cohort::nvls {
namespace {

using Values = std::vector<std::string>;  // One of each member, by rank.

// What a member asks for, and where it is.
struct Request {
  std::string Encode() const { return absl::StrCat(terms, "\n", gpu, "\n", host); }
  static Request Decode(const std::string& text) {
    Values fields = absl::StrSplit(text, absl::MaxSplits('\n', 2));
    fields.resize(3);
    return {fields[0], fields[1], fields[2]};
  }

  std::string terms;  // Equal on all members.
  std::string gpu;
  std::string host;
};

absl::Status Explained(const absl::Status& status, std::string_view explanation) {
  return {status.code(), absl::StrCat(explanation, " (", status.message(), ")")};
}

}  // namespace

// This member's side of an allocation, as a series of steps with an exchange after each. A step
// takes what all members gave in the step before.
class SymmetricMemory::Member {
 public:
  struct Call {
    int rank = 0;
    int size = 0;
    size_t bytes = 0;
    bool multicast = false;
    internal::Instant deadline;
  };
  using Step = absl::StatusOr<std::string> (Member::*)(const Call&, const Values&);

  explicit Member(std::shared_ptr<const gpu::Device> device)
      : device_(device), driver_(device->driver()), held_(std::move(device)) {}

  absl::StatusOr<std::string> Perform(Step step, const Call& call, const Values& values) {
    const internal::MutexLock lock(mutex_);
    if (released_) return absl::CancelledError("the symmetric memory has been released");
    const gpu::ScopedContext current(*device_);
    const gpu::ScopedRelaxedCapture relaxed(*device_);
    return (this->*step)(call, values);
  }

  // Gives the request.
  absl::StatusOr<std::string> Describe(const Call& call, const Values&) {
    if (std::exchange(used_, true)) {
      return absl::FailedPreconditionError("a SymmetricMemory allocates once; make another");
    }
    if (call.bytes == 0 || call.bytes > std::numeric_limits<size_t>::max() / 2) {
      return absl::InvalidArgumentError(
          absl::StrCat("symmetric memory cannot have a size of ", call.bytes, " bytes"));
    }
    COHORT_ASSIGN_OR_RETURN(properties_, MemoryProperties(*device_));
    COHORT_RETURN_IF_ERROR(COHORT_CU(driver_, cuMemGetAllocationGranularity, &unit_, &properties_,
                                     CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    bytes_ = (call.bytes + unit_ - 1) / unit_ * unit_;
    if (call.multicast) {
      COHORT_RETURN_IF_ERROR(MulticastSupport(*device_));
      const CUmulticastObjectProp properties = MulticastProperties(call);
      size_t unit = 0;
      COHORT_RETURN_IF_ERROR(COHORT_CU(driver_, cuMulticastGetGranularity, &unit, &properties,
                                       CU_MULTICAST_GRANULARITY_MINIMUM));
      unit_ = std::max(unit_, unit);
      bytes_ = (call.bytes + unit_ - 1) / unit_ * unit_;
    }
    CUuuid uuid = {};
    COHORT_RETURN_IF_ERROR(COHORT_CU(driver_, cuDeviceGetUuid, &uuid, device_->handle()));
    return Request{.terms = absl::StrCat(call.bytes, " bytes ", call.multicast ? "with" : "without",
                                         " multicast, in units of ", unit_),
                   .gpu = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)}),
                   .host = DescriptorChannel::Reach()}
        .Encode();
  }

  // Makes this member's memory, and the first member the multicast object. Gives the way to them:
  // fabric handles, or a channel's address.
  absl::StatusOr<std::string> Create(const Call& call, const Values& requests)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    COHORT_RETURN_IF_ERROR(Compare(call, requests));
    COHORT_RETURN_IF_ERROR(CreateMemory());
    addresses_.resize(call.size);
    COHORT_ASSIGN_OR_RETURN(addresses_[call.rank], held_.Map(memory_, bytes_, unit_));
    if (call.size == 1) return "";

    std::vector<Handle> shared = {memory_};
    if (call.multicast && call.rank == 0) {
      const absl::StatusOr<Handle> object = held_.CreateMulticast(MulticastProperties(call));
      COHORT_RETURN_IF_ERROR(Diagnosed(object.status()));
      shared.push_back(object_ = *object);
    }
    std::string fabric_handles;
    for (const Handle handle : shared) {
      CUmemFabricHandle fabric = {};
      int descriptor = -1;
      void* const out = over_fabric() ? static_cast<void*>(&fabric) : &descriptor;
      COHORT_RETURN_IF_ERROR(
          COHORT_CU(driver_, cuMemExportToShareableHandle, out, handle, handle_type(), 0));
      if (over_fabric()) {
        fabric_handles.append(reinterpret_cast<const char*>(&fabric), sizeof(fabric));
      } else {
        exported_.emplace_back(descriptor);
      }
    }
    if (over_fabric()) return fabric_handles;
    COHORT_ASSIGN_OR_RETURN(channel_, DescriptorChannel::Open());
    return channel_->address();
  }

  absl::StatusOr<std::string> Send(const Call& call, const Values& ways)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ways_ = ways;
    for (int peer = 0; channel_ && peer < call.size; ++peer) {
      if (peer == call.rank) continue;
      COHORT_RETURN_IF_ERROR(channel_->Send(ways[peer], call.rank, exported_, call.deadline));
    }
    exported_.clear();
    return "";
  }

  // Maps the peers' memory, and adds this device to the multicast object.
  absl::StatusOr<std::string> Import(const Call& call, const Values&)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Letters letters;
    if (channel_) {
      COHORT_ASSIGN_OR_RETURN(letters, channel_->Collect(call.deadline));
    }
    for (int peer = 0; peer < call.size; ++peer) {
      if (peer == call.rank) continue;
      COHORT_ASSIGN_OR_RETURN(const Handle memory, ImportFrom(letters, peer, 0));
      COHORT_ASSIGN_OR_RETURN(addresses_[peer], held_.Map(memory, bytes_, unit_));
    }
    if (!call.multicast) return "";
    if (call.rank != 0) {
      COHORT_ASSIGN_OR_RETURN(object_, ImportFrom(letters, 0, 1));
    }
    COHORT_RETURN_IF_ERROR(
        Diagnosed(COHORT_CU(driver_, cuMulticastAddDevice, object_, device_->handle())));
    return "";
  }

  // Mapping and binding block, with no timeout, until all devices have been added, which the
  // exchange before has confirmed. Binding comes last so that Release begins with unbinding.
  absl::StatusOr<std::string> MapMulticast(const Call&, const Values&)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const absl::StatusOr<void*> address = held_.Map(object_, bytes_, unit_);
    COHORT_RETURN_IF_ERROR(Diagnosed(address.status()));
    multicast_address_ = *address;
    return "";
  }

  absl::StatusOr<std::string> Bind(const Call&, const Values&)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    COHORT_RETURN_IF_ERROR(Diagnosed(held_.Bind(object_, memory_, bytes_)));
    return "";
  }

  void Finish(SymmetricMemory& result) {
    const internal::MutexLock lock(mutex_);
    channel_.reset();
    result.bytes_ = bytes_;
    result.peers_ = addresses_;
    result.multicast_ = multicast_address_;
  }

  absl::Status Release() {
    const internal::MutexLock lock(mutex_);
    released_ = true;
    channel_.reset();
    exported_.clear();
    return held_.Release();
  }

 private:
  using Letters = std::map<int, std::vector<Descriptor>>;

  bool over_fabric() const { return !apart_.empty(); }
  CUmemAllocationHandleType handle_type() const {
    return over_fabric() ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }

  CUmulticastObjectProp MulticastProperties(const Call& call) const {
    return {.numDevices = static_cast<unsigned>(call.size),
            .size = bytes_,
            .handleTypes = handle_type(),
            .flags = 0};
  }

  absl::Status Diagnosed(const absl::Status& status) const {
    return BindError(Diagnose(*device_, status), status);
  }

  absl::Status CannotShare(const absl::Status& cause) const {
    return absl::FailedPreconditionError(absl::StrCat(
        "the members cannot share memory: ", apart_,
        ", and between hosts or containers that takes one NVLink domain with fabric handles (an "
        "IMEX channel); use a group within one host (",
        cause.message(), ")"));
  }

  absl::Status Compare(const Call& call, const Values& requests) {
    const Request first = Request::Decode(requests[0]);
    std::map<std::string, int> users;  // Of each GPU.
    for (int peer = 0; peer < call.size; ++peer) {
      const Request request = Request::Decode(requests[peer]);
      if (request.terms != first.terms) {
        return absl::InvalidArgumentError(
            absl::StrCat("symmetric memory must be equal on all members, but member 0 asks for ",
                         first.terms, " and member ", peer, " for ", request.terms));
      }
      if (request.host != first.host && apart_.empty()) {
        apart_ =
            absl::StrCat("member 0 is on ", first.host, " and member ", peer, " on ", request.host);
      }
      const auto [user, alone] = users.emplace(request.host + request.gpu, peer);
      if (call.multicast && !alone) {
        return absl::FailedPreconditionError(
            absl::StrCat("multicast needs a GPU for each member, but members ", user->second,
                         " and ", peer, " share one; allocate without multicast"));
      }
    }
    return absl::OkStatus();
  }

  // Fabric handles are asked for wherever they are allowed, as NCCL may need them to register it.
  absl::Status CreateMemory() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    COHORT_ASSIGN_OR_RETURN(
        const bool fabric,
        HasAttribute(driver_, device_->handle(), CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED));
    absl::StatusOr<Handle> memory = absl::UnimplementedError("this GPU has no fabric handles");
    if (fabric) {
      CUmemAllocationProp both = properties_;
      both.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(
          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC);
      memory = held_.CreateMemory(bytes_, both);
    }
    if (absl::IsUnimplemented(memory.status()) || absl::IsPermissionDenied(memory.status())) {
      if (over_fabric()) return CannotShare(memory.status());
      memory = held_.CreateMemory(bytes_, properties_);
    }
    if (absl::IsResourceExhausted(memory.status())) {
      return Explained(
          memory.status(),
          absl::StrCat("cannot allocate ", bytes_, " bytes: ", Explain(BindFailure::kOutOfMemory)));
    }
    COHORT_ASSIGN_OR_RETURN(memory_, std::move(memory));
    return absl::OkStatus();
  }

  // The `index`th handle that the peer shared.
  absl::StatusOr<Handle> ImportFrom(Letters& letters, int peer, size_t index)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    CUmemFabricHandle fabric = {};
    const size_t arrived =
        over_fabric() ? ways_[peer].size() / sizeof(fabric) : letters[peer].size();
    if (index >= arrived) {
      return absl::InternalError(absl::StrCat("the memory handle of member ", peer,
                                              " did not arrive; run all ranks as one user"));
    }
    if (!over_fabric()) {
      const intptr_t descriptor = letters[peer][index].get();
      return held_.Import(reinterpret_cast<void*>(descriptor), handle_type());
    }
    std::memcpy(&fabric, ways_[peer].data() + index * sizeof(fabric), sizeof(fabric));
    absl::StatusOr<Handle> handle = held_.Import(&fabric, handle_type());
    if (handle.ok() || absl::IsResourceExhausted(handle.status())) return handle;
    return CannotShare(handle.status());
  }

  const std::shared_ptr<const gpu::Device> device_;
  const gpu::Driver& driver_;

  internal::Mutex mutex_;  // Held for the whole of a step.
  bool used_ = false;
  bool released_ ABSL_GUARDED_BY(mutex_) = false;
  Holdings held_ ABSL_GUARDED_BY(mutex_);
  CUmemAllocationProp properties_ = {};
  size_t unit_ = 0;
  size_t bytes_ = 0;
  std::string apart_;  // Names two members on different hosts, if there are any.
  Handle memory_ = 0;
  Handle object_ = 0;
  std::vector<Descriptor> exported_ ABSL_GUARDED_BY(mutex_);
  std::optional<DescriptorChannel> channel_ ABSL_GUARDED_BY(mutex_);
  Values ways_;
  std::vector<void*> addresses_ ABSL_GUARDED_BY(mutex_);
  void* multicast_address_ = nullptr;
};

SymmetricMemory::SymmetricMemory(std::shared_ptr<const gpu::Device> device)
    : member_(std::make_shared<Member>(std::move(device))) {}

SymmetricMemory::~SymmetricMemory() = default;

absl::Status SymmetricMemory::Allocate(Peers& peers, size_t bytes, bool multicast) {
  const Member::Call call = {.rank = peers.rank(),
                             .size = peers.size(),
                             .bytes = bytes,
                             .multicast = multicast && peers.size() > 1,
                             .deadline = peers.deadline()};
  std::vector<Member::Step> steps = {&Member::Describe, &Member::Create, &Member::Send,
                                     &Member::Import};
  if (call.multicast) steps.insert(steps.end(), {&Member::MapMulticast, &Member::Bind});

  Values values;
  for (const Member::Step step : steps) {
    const auto mine = std::make_shared<std::string>();
    const absl::Status status = peers.Run([member = member_, step, call, values, mine] {
      COHORT_ASSIGN_OR_RETURN(*mine, member->Perform(step, call, values));
      return absl::OkStatus();
    });
    COHORT_ASSIGN_OR_RETURN(
        values, peers.Exchange(status.ok() ? absl::StatusOr<std::string>(*mine) : status));
  }
  member_->Finish(*this);
  return absl::OkStatus();
}

absl::Status SymmetricMemory::Release() { return member_->Release(); }

}  // namespace cohort::nvls
