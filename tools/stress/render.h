#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tools/stress/record.h"
#include "tools/stress/settings.h"
#include "tools/stress/verdict.h"

namespace cohort::tools::stress {

// In text.cc.

// Prints on standard output, or on standard error if a report goes there.
void Say(const Settings& settings, std::string_view text);
// Prints a line on standard error.
void Complain(std::string_view message);

// "backend nccl, NVIDIA H100, NCCL 2.28.9", by which a run on the simulator also shows.
std::string PlatformText(const Platform& platform);
// A line for each leak, wrong result, failure and note, and one on NVLS.
std::vector<std::string> Remarks(const Summary& summary);
std::string RenderHeader(const Settings& settings, const Platform& platform, int ranks);
std::string RenderText(const Summary& summary);

// In markup.cc.

std::string RenderJunit(const Summary& summary);
// One file, with no script.
std::string RenderHtml(const Summary& summary);

// In json.cc.

// Fields may be added to a version, and none may change or go; see docs/leak-gate.md.
inline constexpr int kFormatVersion = 1;
std::string RenderJson(const Summary& summary);

// A record on its way between ranks.
Json EncodeRecord(const Record& record);
std::optional<Record> DecodeRecord(const Json& json);

}  // namespace cohort::tools::stress
