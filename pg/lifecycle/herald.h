#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/worker_pool.h"
#include "pg/options.h"

namespace cohort::internal {

// Tells the outside what happens: events to Options::on_event, and dumps to Options::dump_folder.
// The hook and the file system may block, so what has no caller to wait for it goes to a worker.
// Thread-safe.
class Herald {
 public:
  // Does nothing for an empty name.
  static absl::Status MakeFolder(const std::string& folder);

  explicit Herald(const Options& options);

  bool tells() const { return hook_->call != nullptr; }
  bool dumps() const { return !folder_.empty(); }

  void Tell(const Event& event) const { hook_->Tell(event); }
  void TellSoon(Event event);
  // Waits a moment for it, since the process may be about to end.
  void WriteDump(int rank, std::string dump);
  // Joins the workers that are done.
  void Sweep();
  // Waits for the rest until `until`. After it, the hook is not called again.
  void Close(Instant until);

 private:
  struct Hook {
    void Tell(const Event& event) const;

    std::function<void(const Event&)> call;
    std::atomic<bool> closed = false;
  };

  std::shared_ptr<Work> Start(std::string what, std::function<absl::Status()> task);

  const std::shared_ptr<Hook> hook_;
  const std::string folder_;
  WorkerPool pool_{std::make_shared<Signal>(), /*bound=*/1};
  Mutex mutex_;
  std::vector<std::shared_ptr<Work>> works_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::internal
