// What the sections that time collectives work on.
#pragma once

#include <array>

#include "tools/bench/results.h"
#include "tools/bench/rig.h"

namespace cohort::tools {

inline constexpr size_t kMib = size_t{1} << 20;

std::string SizeText(size_t bytes);

// A buffer of zeros, which stay zeros under any sum, and a stream to work on it.
struct Track {
  absl::Status Start(const Rig& rig, size_t bytes);

  gpu::DeviceMemory memory;
  gpu::Stream stream;
};

// What a section's steps share. A step that hangs keeps it alive.
struct Stage {
  std::array<Track, 3> tracks;
  std::unique_ptr<Registry> registry;
  std::array<Group, 2> groups;
  ncclComm_t raw = nullptr;
};

// Runs part of a section on a stage of its own, and notes a failure.
void OnStage(const Rig& rig, Section& section, const std::string& name,
             const std::function<absl::Status(const std::shared_ptr<Stage>&)>& body);

}  // namespace cohort::tools
