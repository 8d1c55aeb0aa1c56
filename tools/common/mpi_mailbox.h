#pragma once

#include <mpi.h>

#include <list>
#include <vector>

#include "tools/common/mailbox.h"

namespace cohort::tools {

// On one tag of MPI_COMM_WORLD. MPI may use its buffers until MPI_Finalize, so it must outlive
// that.
class MpiMailbox final : public Mailbox {
 public:
  explicit MpiMailbox(int tag) : tag_(tag) {}

  void Post(int to, const Json& value) override;
  bool Flush(absl::Duration limit) override;

 private:
  struct Transit {
    int peer;
    std::vector<uint8_t> bytes;  // CBOR, in which a text need not be UTF-8.
    MPI_Request request = MPI_REQUEST_NULL;
  };

  std::optional<Message> Take(int from) override;

  const int tag_;
  std::list<Transit> outgoing_;
  std::list<Transit> incoming_;
};

}  // namespace cohort::tools
