#include "pg/coordination/ballot.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/wire.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

constexpr size_t kMostRanksNamed = 8;
constexpr size_t kMostValuesNamed = 4;

// SplitMix64's finalizer, so that differences between neighbours do not cancel by chance.
uint64_t Stirred(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

void Ballot::Holders::Add(const Holders& other) {
  count += other.count;
  first.insert(first.end(), other.first.begin(), other.first.end());
  std::sort(first.begin(), first.end());
  first.resize(std::min(first.size(), kMostRanksNamed));
}

std::string Ballot::Holders::Text() const {
  const int unnamed = count - static_cast<int>(first.size());
  return absl::StrCat(RanksText(Members::Of(first).value_or(Members())),
                      unnamed > 0 ? absl::StrCat(" and ", unnamed, " more") : "");
}

void Ballot::Require(const std::string& field, const std::string& value) {
  fields_[field] = {{value, voters_}};
}

void Ballot::Max(const std::string& key, int64_t number) {
  const auto entry = maxima_.emplace(key, number).first;
  entry->second = std::max(entry->second, number);
}

void Ballot::Add(const std::string& key, int64_t number) {
  const uint64_t sum = sums_[key] += static_cast<uint64_t>(number);
  if (sum == 0) sums_.erase(key);
}

// Each member adds a number of its own and takes away the next one's.
void Ballot::Pledge(const std::string& key, uint64_t token, const Members& members) {
  const int next = members[(*members.PlaceOf(rank_) + 1) % members.size()];
  Add(key, static_cast<int64_t>(Stirred(Stirred(token) + rank_) - Stirred(Stirred(token) + next)));
}

void Ballot::Fail(const absl::Status& cause, int64_t unix_nanos) {
  if (!cause_.ok() || cause.ok()) return;
  cause_ = cause;
  cause_time_ = unix_nanos;
  if (absl::IsDeadlineExceeded(cause)) timed_out_ = voters_;
}

std::optional<int64_t> Ballot::MaxOf(const std::string& key) const {
  const auto entry = maxima_.find(key);
  return entry == maxima_.end() ? std::nullopt : std::optional(entry->second);
}

std::optional<int64_t> Ballot::MinOf(const std::string& key) const {
  const std::optional<int64_t> negated = MaxOf(key);
  return negated ? std::optional(-*negated) : std::nullopt;
}

std::string Ballot::Difference(const std::string& field, const Values& values) {
  std::vector<std::string> parts;
  for (const auto& [value, holders] : values) {
    parts.push_back(absl::StrCat(value, " on ", holders.Text()));
  }
  return absl::StrCat(field, " is ", absl::StrJoin(parts, " but "));
}

absl::Status Ballot::Outcome(std::string_view call) const {
  // Ranks in different calls differ in much else, and a rank that failed early may have left its
  // fields out, so the order matters.
  if (const auto calls = fields_.find(kCall); calls != fields_.end() && calls->second.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("ranks disagree: ", Difference(kCall, calls->second),
                     "; make the same calls in the same order"));
  }
  if (absl::IsDeadlineExceeded(cause_)) {
    // The first to run out of time is as likely to be waiting as to be the one that is stuck.
    return Annotate(absl::StrCat(call, " timed out on ", timed_out_.Text(),
                                 ", though all ranks answer. On rank ", rank_, ", "),
                    cause_,
                    ". This or a peer's call is stuck; the next Destroy's report names any thread "
                    "that stays so");
  }
  if (!cause_.ok()) return Annotate(absl::StrCat(call, " failed on rank ", rank_, ": "), cause_);
  std::vector<std::string> differences;
  for (const auto& [field, values] : fields_) {
    if (values.size() > 1) differences.push_back(Difference(field, values));
  }
  if (differences.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("ranks disagree in ", call, ": ",
                                                 absl::StrJoin(differences, "; "),
                                                 "; make it the same on all ranks"));
}

std::string Ballot::Encode() const {
  Writer writer;
  const auto write_holders = [&](const Holders& holders) {
    writer.Int(holders.count).Int(static_cast<int64_t>(holders.first.size()));
    for (const int rank : holders.first) writer.Int(rank);
  };
  writer.Int(rank_).Status(cause_).Int(cause_time_);
  write_holders(voters_);
  write_holders(timed_out_);
  writer.Int(static_cast<int64_t>(fields_.size()));
  for (const auto& [field, values] : fields_) {
    writer.Text(field).Int(static_cast<int64_t>(values.size()));
    for (const auto& [value, holders] : values) {
      writer.Text(value);
      write_holders(holders);
    }
  }
  writer.Int(static_cast<int64_t>(sums_.size()));
  for (const auto& [key, sum] : sums_) writer.Text(key).Int(static_cast<int64_t>(sum));
  for (const auto& [key, number] : maxima_) writer.Text(key).Int(number);
  return writer.Take();
}

Ballot Ballot::Decode(std::string_view bytes) {
  Reader reader(bytes);
  const auto read_holders = [&] {
    Holders holders{.count = static_cast<int>(reader.Int()), .first = {}};
    for (int64_t n = reader.Int(); n > 0 && reader.more(); --n) {
      holders.first.push_back(reader.Int());
    }
    return holders;
  };
  Ballot ballot(reader.Int());
  ballot.cause_ = reader.Status();
  ballot.cause_time_ = reader.Int();
  ballot.voters_ = read_holders();
  ballot.timed_out_ = read_holders();
  for (int64_t fields = reader.Int(); fields > 0 && reader.more(); --fields) {
    Values& values = ballot.fields_[reader.Text()];
    for (int64_t n = reader.Int(); n > 0 && reader.more(); --n) {
      const std::string value = reader.Text();
      values[value] = read_holders();
    }
  }
  for (int64_t sums = reader.Int(); sums > 0 && reader.more(); --sums) {
    const std::string key = reader.Text();
    ballot.Add(key, reader.Int());
  }
  while (reader.more()) {
    const std::string key = reader.Text();
    ballot.maxima_[key] = reader.Int();
  }
  return ballot;
}

void Ballot::Merge(Ballot other) {
  for (const auto& entry : fields_) {
    other.fields_.emplace(entry.first, Values{{"unset", other.voters_}});
  }
  for (const auto& [field, theirs] : other.fields_) {
    Values& ours = fields_.emplace(field, Values{{"unset", voters_}}).first->second;
    for (const auto& [value, holders] : theirs) {
      if (ours.size() < kMostValuesNamed || ours.contains(value)) ours[value].Add(holders);
    }
  }
  voters_.Add(other.voters_);
  timed_out_.Add(other.timed_out_);
  for (const auto& [key, number] : other.maxima_) Max(key, number);
  for (const auto& [key, sum] : other.sums_) Add(key, static_cast<int64_t>(sum));
  if (!other.cause_.ok() &&
      (cause_.ok() || std::pair(other.cause_time_, other.rank_) < std::pair(cause_time_, rank_))) {
    cause_ = other.cause_;
    cause_time_ = other.cause_time_;
    rank_ = other.rank_;
  }
}

}  // namespace cohort::internal
