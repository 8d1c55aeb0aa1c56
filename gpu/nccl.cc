#include "gpu/nccl.h"

#include <cstddef>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "gpu/library.h"

namespace cohort::gpu {
namespace {

static_assert(offsetof(NcclConfig, net_name) == offsetof(ncclConfig_t, netName));
static_assert(offsetof(NcclConfig, collnet_enable) == offsetof(ncclConfig_t, collnetEnable));
static_assert(offsetof(NcclConfig, traffic_class) == offsetof(ncclConfig_t, trafficClass));
static_assert(offsetof(NcclConfig, cta_policy) == offsetof(ncclConfig_t, CTAPolicy));
static_assert(offsetof(NcclConfig, nvls_ctas) == offsetof(ncclConfig_t, nvlsCTAs));
static_assert(offsetof(NcclConfig, nvlink_centric_sched) ==
              offsetof(ncclConfig_t, nvlinkCentricSched));
#if NCCL_VERSION_CODE >= 23007
static_assert(offsetof(NcclConfig, graph_stream_ordering) ==
              offsetof(ncclConfig_t, graphStreamOrdering));
#endif
#if NCCL_VERSION_CODE >= 23200
static_assert(offsetof(NcclConfig, nvls_host_mode) == offsetof(ncclConfig_t, nvlsHostMode));
#endif

constexpr const char* kNoText = nullptr;
constexpr std::string_view kCodePayload = "cohort/nccl-result";

absl::StatusOr<Nccl> LoadNccl() {
  COHORT_ASSIGN_OR_RETURN(const Library library, Library::Open("libnccl.so.2"));
  Nccl nccl;
#define COHORT_BIND(name) library.Bind<ncclInvalidUsage>(#name, nccl.name);
  COHORT_NCCL_FUNCTIONS(COHORT_BIND)
  COHORT_BIND(ncclCommSuspend)
  COHORT_BIND(ncclCommResume)
  COHORT_BIND(ncclCommMemStats)
#undef COHORT_BIND
  library.Bind<kNoText>("ncclGetErrorString", nccl.ncclGetErrorString);
  library.Bind<kNoText>("ncclGetLastError", nccl.ncclGetLastError);
  nccl.path = library.path();
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl, ncclGetVersion, &nccl.version));
  if (nccl.version < kNcclOldestSupported) {
    return absl::FailedPreconditionError(
        absl::StrCat(nccl.path, " is NCCL ", NcclVersionText(nccl.version), "; install ",
                     NcclVersionText(kNcclOldestSupported), " or later"));
  }
  return nccl;
}

absl::StatusCode StatusCodeOf(ncclResult_t result) {
  switch (result) {
    case ncclInvalidArgument:
      return absl::StatusCode::kInvalidArgument;
    case ncclInvalidUsage:
      return absl::StatusCode::kFailedPrecondition;
    case ncclRemoteError:
      return absl::StatusCode::kUnavailable;
    default:
      return absl::StatusCode::kInternal;
  }
}

}  // namespace

absl::StatusOr<const Nccl*> Nccl::Load() {
  // Never destroyed: a thread that was set aside may still use the table while the process exits.
  static const absl::NoDestructor<absl::StatusOr<Nccl>> nccl(LoadNccl());
  if (!nccl->ok()) return nccl->status();
  return &**nccl;
}

absl::Status Nccl::Error(ncclResult_t result, const char* function) const {
  std::string message = absl::StrCat(function, " failed with NCCL error ", static_cast<int>(result),
                                     ", ", absl::NullSafeStringView(ncclGetErrorString(result)));
  // One buffer for the whole process, so the text may belong to another thread's call.
  const std::string_view detail =
      absl::StripAsciiWhitespace(absl::NullSafeStringView(ncclGetLastError(nullptr)));
  if (!detail.empty()) absl::StrAppend(&message, " [NCCL's last warning: ", detail, "]");
  if (detail.empty()) absl::StrAppend(&message, "; NCCL_DEBUG=WARN says more");
  absl::Status status(StatusCodeOf(result), message);
  status.SetPayload(kCodePayload, absl::Cord(absl::StrCat(static_cast<int>(result))));
  return status;
}

std::optional<ncclResult_t> NcclCode(const absl::Status& status) {
  const std::optional<int> code = NumberIn(status, kCodePayload);
  return code ? std::optional(static_cast<ncclResult_t>(*code)) : std::nullopt;
}

}  // namespace cohort::gpu
