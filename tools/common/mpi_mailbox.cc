#include "tools/common/mpi_mailbox.h"

#include "base/clock.h"

namespace cohort::tools {
namespace {

enum class Progress { kPending, kDone, kFailed };

Progress Test(MPI_Request& request) {
  int done = 0;
  if (MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) return Progress::kFailed;
  return done != 0 ? Progress::kDone : Progress::kPending;
}

}  // namespace

void MpiMailbox::Post(int to, const Json& value) {
  auto& [peer, bytes, request] = outgoing_.emplace_back(Transit{to, Json::to_cbor(value)});
  MPI_Isend(bytes.data(), bytes.size(), MPI_BYTE, peer, tag_, MPI_COMM_WORLD, &request);
}

bool MpiMailbox::Flush(absl::Duration limit) {
  const internal::Instant until = internal::Now() + limit;
  for (internal::Backoff backoff;; backoff.Pause()) {
    outgoing_.remove_if([](Transit& one) { return Test(one.request) != Progress::kPending; });
    if (outgoing_.empty() || internal::Now() >= until) return outgoing_.empty();
  }
}

std::optional<Mailbox::Message> MpiMailbox::Take(int from) {
  if (from == kAnyRank) from = MPI_ANY_SOURCE;
  Flush(absl::ZeroDuration());
  int found = 0;
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status;
  if (MPI_Improbe(from, tag_, MPI_COMM_WORLD, &found, &handle, &status) == MPI_SUCCESS &&
      found != 0) {
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    Transit& transit =
        incoming_.emplace_back(Transit{status.MPI_SOURCE, std::vector<uint8_t>(size)});
    MPI_Imrecv(transit.bytes.data(), size, MPI_BYTE, &handle, &transit.request);
  }
  for (auto transit = incoming_.begin(); transit != incoming_.end(); ++transit) {
    if (from != MPI_ANY_SOURCE && from != transit->peer) continue;
    const Progress progress = Test(transit->request);
    if (progress == Progress::kPending && from == MPI_ANY_SOURCE) continue;
    if (progress == Progress::kPending) break;
    Message message{transit->peer,
                    Json::from_cbor(transit->bytes, true, /*allow_exceptions=*/false)};
    incoming_.erase(transit);
    // What is no CBOR comes from another version of the tool, whose rank then counts as lost.
    if (progress == Progress::kDone && !message.value.is_discarded()) return message;
    break;
  }
  return std::nullopt;
}

}  // namespace cohort::tools
