// A registry's parts without the registry, around resources that only write down what is done to
// them.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "pg/lifecycle/communicator_factory.h"
#include "tests/pg/in_memory.h"
#include "tests/support/matchers.h"

namespace cohort::internal {

class Log {
 public:
  void Add(std::string line) {
    const std::lock_guard lock(mutex_);
    lines_.push_back(std::move(line));
  }
  std::vector<std::string> Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(lines_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> lines_;
};

class Thing : public Resource {
 public:
  explicit Thing(std::string name, ReleasePolicy policy = {}, Task release = nullptr)
      : Resource(policy, "thing", std::move(name), ""), release_(std::move(release)) {}

  absl::Status Release(bool /*forced*/) override {
    return release_ ? release_() : absl::OkStatus();
  }

 private:
  const Task release_;
};

template <typename T>
std::vector<std::string> Names(const List<T>& list) {
  std::vector<std::string> names;
  names.reserve(list.size());
  for (const auto& resource : list) names.push_back(resource->name());
  return names;
}

struct Parts {
  explicit Parts(const std::shared_ptr<Transport>& transport, Options given = {})
      : options(std::move(given)),
        mailbox(std::make_shared<Mailbox>(transport)),
        backends(transport->host_backend()),
        gate(ledger, mailbox, backends, std::make_shared<FlightRecorder>()),
        table(*ledger, backends, options, transport->rank(), transport->size()),
        releaser(table, options),
        budget(*ledger, table, releaser, options.nvls, transport->rank()) {
    options.collective_deadline = options.deadline;
  }

  std::unique_ptr<Call> Begin(absl::Duration timeout = absl::Minutes(1)) {
    return gate.Begin("a test", Deadline(Now(), timeout)).value();
  }

  Options options;
  const std::shared_ptr<Ledger> ledger = std::make_shared<Ledger>();
  const std::shared_ptr<Mailbox> mailbox;
  Backends backends;
  CallGate gate;
  GroupTable table;
  Releaser releaser;
  MulticastBudget budget;
};

}  // namespace cohort::internal
