#include "tools/stress/mailbox.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "gpu/status_macros.h"

namespace cohort::tools::stress {
namespace {

enum class Progress { kPending, kDone, kFailed };

Progress Test(MPI_Request& request) {
  int done = 0;
  if (MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) return Progress::kFailed;
  return done != 0 ? Progress::kDone : Progress::kPending;
}

}  // namespace

void Mailbox::Post(int to, std::string text) {
  Transit& transit = outgoing_.emplace_back(Transit{{to, std::move(text)}});
  const std::string& bytes = transit.message.text;
  MPI_Isend(bytes.data(), bytes.size(), MPI_CHAR, to, tag_, MPI_COMM_WORLD, &transit.request);
}

bool Mailbox::Sent() {
  outgoing_.remove_if([](Transit& transit) { return Test(transit.request) != Progress::kPending; });
  return outgoing_.empty();
}

std::optional<Mailbox::Message> Mailbox::Poll(int from) {
  Sent();
  int found = 0;
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status;
  if (MPI_Improbe(from, tag_, MPI_COMM_WORLD, &found, &handle, &status) == MPI_SUCCESS &&
      found != 0) {
    int size = 0;
    MPI_Get_count(&status, MPI_CHAR, &size);
    Transit& transit = incoming_.emplace_back(Transit{{status.MPI_SOURCE, std::string(size, 0)}});
    MPI_Imrecv(transit.message.text.data(), size, MPI_CHAR, &handle, &transit.request);
  }
  for (auto transit = incoming_.begin(); transit != incoming_.end(); ++transit) {
    if (from != MPI_ANY_SOURCE && from != transit->message.from) continue;
    const Progress progress = Test(transit->request);
    if (progress == Progress::kPending && from == MPI_ANY_SOURCE) continue;
    std::optional<Message> message;
    if (progress == Progress::kDone) message = std::move(transit->message);
    if (progress != Progress::kPending) incoming_.erase(transit);
    return message;
  }
  return std::nullopt;
}

absl::StatusOr<std::string> Lockstep::Receive(int from) {
  recorder_.Tick();
  // The rank may itself be waiting, and its error would say more than this one.
  Backoff backoff(recorder_, deadline_ + absl::Milliseconds(2500));
  const std::string waiting_for = absl::StrCat("rank ", from);
  while (true) {
    if (std::optional<Mailbox::Message> message = mailbox_.Poll(from)) return message->text;
    COHORT_RETURN_IF_ERROR(backoff.Sleep(waiting_for));
  }
}

absl::StatusOr<bool> Lockstep::Any(bool mine) {
  for (int distance = 1; distance < size_; distance *= 2) {
    mailbox_.Post((rank_ + distance) % size_, mine ? "1" : "0");
    const absl::StatusOr<std::string> theirs = Receive((rank_ - distance + size_) % size_);
    COHORT_RETURN_IF_ERROR(theirs.status());
    mine = mine || *theirs == "1";
  }
  return mine;
}

absl::StatusOr<std::string> Lockstep::Broadcast(const std::string& text) {
  COHORT_ASSIGN_OR_RETURN(std::string first, rank_ == 0 ? text : Receive((rank_ - 1) / 2));
  for (const int child : {2 * rank_ + 1, 2 * rank_ + 2}) {
    if (child < size_) mailbox_.Post(child, first);
  }
  return first;
}

}  // namespace cohort::tools::stress
