#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "tools/switch/machine.h"
#include "tools/switch/pool.h"

namespace cohort::tools::nvswitch {

// The node's folder (see node.h), which ends with this object.
class Stage {
 public:
  // `log` may be empty.
  static absl::StatusOr<std::unique_ptr<Stage>> Build(const Machine& machine,
                                                      const NodeSettings& settings,
                                                      const std::string& log);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage();

  // Changes this process's environment and limits, so that its children run on the node.
  void Enter(const Machine& machine) const;

  Pool& pool() { return *pool_; }

 private:
  explicit Stage(std::filesystem::path folder) : folder_(std::move(folder)) {}
  absl::Status Link(const std::string& target, const char* name) const;

  const std::filesystem::path folder_;
  std::unique_ptr<Pool> pool_;
};

}  // namespace cohort::tools::nvswitch
