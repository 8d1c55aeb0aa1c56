#include "pg/registry/admissions.h"

#include <algorithm>

#include "base/wire.h"
#include "pg/coordination/errors.h"
#include "pg/lifecycle/communicator_factory.h"
#include "topology/version.h"

namespace cohort::internal {

void RequireOptions(const Options& options, Ballot& ballot) {
  static constexpr const char* kSharing[] = {"lanes", "all", "none"};
  const auto require = [&](const std::string& name, const absl::AlphaNum& value) {
    ballot.Require("the option " + name, std::string(value.Piece()));
  };
  const auto flag = [](bool on) { return on ? "on" : "off"; };
  ballot.Require("Cohort's version", std::string(kVersion));
  require("backend", BackendName(options.backend));
  require("sharing", kSharing[static_cast<size_t>(options.sharing) % std::size(kSharing)]);
  require("nonblocking", flag(options.nonblocking));
  require("connect", flag(options.connect));
  require("lazy", flag(options.lazy));
  require("warm", flag(options.warm));
  require("watch_ranks", flag(options.watch_ranks));
  require("contain_faults", flag(options.contain_faults));
  require("keep_idle", options.keep_idle);
  require("nvls.slots", options.nvls.slots);
  require("nvls.reserve", options.nvls.reserve);
  require("nvls.refuse_when_short", flag(options.nvls.refuse_when_short));
  require("nvls.change_environment", flag(options.nvls.change_environment));
}

absl::StatusOr<std::vector<Members>> FindAlike(Call& call, Rendezvous& rendezvous, const char* tag,
                                               const Members& members,
                                               const std::vector<std::string>& names) {
  const auto hash = [](const std::string& name) {
    return static_cast<int64_t>(StableHash(0, name));
  };
  Writer mine;
  std::vector<int64_t> hashes;
  mine.Int(call.rank());
  for (const std::string& name : names) mine.Int(hashes.emplace_back(hash(name)));
  COHORT_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                          call.Gather(rendezvous, {{tag, members, mine.Take()}}));
  std::vector<std::vector<int>> ranks(names.size());
  for (Reader reader(all[0]); reader.more();) {
    const int rank = reader.Int();
    for (size_t i = 0; i < names.size(); ++i) {
      if (reader.Int() == hashes[i]) ranks[i].push_back(rank);
    }
  }
  std::vector<Members> alike;
  alike.reserve(ranks.size());
  for (const std::vector<int>& some : ranks) alike.push_back(*Members::Of(some));
  return alike;
}

void Admissions::Settle(Whereabouts mine, Members known) {
  mine_ = std::move(mine);
  known_ = std::move(known);
}

void Admissions::OpenDoor(Instant until) {
  if (!options_.secret.empty()) knocks_ = mailbox_->transport()->AnswerDoor(options_.secret, until);
}

Ballot Admissions::Settings(const Call& call) const {
  Ballot ballot(info_.rank);
  RequireOptions(options_, ballot);
  ballot.Require("NCCL's version", info_.nccl_version);
  call.backends().primary()->AddSettings(ballot);
  return ballot;
}

// The version comes first, since what follows it may differ in another.
void Admissions::AskToJoin(const Call& call) const {
  Writer request;
  request.Text(kVersion).Status(info_.nvls).Text(Settings(call).Encode());
  mailbox_->transport()->AskToJoin(options_.secret, request.Take());
}

absl::Status Admissions::Judge(const Call& call, const Transport::Knock& knock) const {
  if (!knock.request) {
    return absl::PermissionDeniedError("the option secret is not the job's; give the same");
  }
  Reader request(*knock.request);
  if (const std::string version = request.Text(); version != kVersion) {
    return absl::InvalidArgumentError(absl::StrCat("Cohort's version is ", version, " here but ",
                                                   kVersion, " in the job; use the same"));
  }
  if (const absl::Status nvls = request.Status(); info_.nvls.ok() && !nvls.ok()) {
    return Annotate("the job uses NVLS, and this process cannot: ", nvls);
  }
  if (on_fabric_) {
    return absl::UnimplementedError(
        "the job's NVLink fabric spans nodes, where NCCL cannot mix old and new processes; start "
        "it with spares");
  }
  Ballot both = Settings(call);
  both.Merge(Ballot::Decode(request.Text()));
  return both.Outcome("joining");
}

std::vector<int> Admissions::Applicants(const Call& call) {
  if (options_.secret.empty()) return {};
  const Instant until = std::min(call.deadline().work(), Now() + timing::kStuckStoreCall);
  std::ranges::move(mailbox_->transport()->AnswerDoor(options_.secret, until),
                    std::back_inserter(knocks_));
  for (const Transport::Knock& knock : std::exchange(knocks_, {})) {
    const absl::Status verdict = Annotate("the job has refused this process: ", Judge(call, knock));
    if (verdict.ok()) {
      applicants_.push_back(knock.rank);
    } else {
      mailbox_->Post(
          knock.rank,
          {.key = {}, .type = Message::kRefusal, .body = Writer().Status(verdict).Take()});
    }
  }
  const Roster& roster = mailbox_->roster();
  std::erase_if(applicants_,
                [&](int rank) { return roster.present().Contains(rank) || roster.IsGone(rank); });
  return applicants_;
}

bool Admissions::SeesStrangers() const {
  return !options_.secret.empty() && !AllAmong(mailbox_->roster().present(), known_);
}

absl::Status Admissions::Introduce(Call& call, const RendezvousPtr& rendezvous) {
  const bool joining = known_.empty();
  const absl::StatusOr<std::vector<Members>> alike =
      FindAlike(call, *rendezvous, "nodes", rendezvous->members(),
                {mine_.node, mine_.domain, mine_.node + mine_.gpu, joining ? "new" : "old"});
  Ballot ballot = call.NewBallot();
  absl::Status own;
  if (alike.ok() && joining && !mine_.may_share_gpu) {
    const Members& sharers = (*alike)[2];
    const Members older = Without(sharers, (*alike)[3]);
    if (const int owner = older.empty() ? sharers[0] : older[0]; owner != info_.rank) {
      own = absl::InvalidArgumentError(
          absl::StrCat("this process would share GPU ", info_.device, " with rank ", owner,
                       ", which NCCL refuses; set the option device to one that is free"));
      ballot.Max(absl::StrCat("dismiss ", info_.rank), info_.rank);
    }
  }
  if (!info_.nvls.ok() && !joining) ballot.Max("no NVLS", 1);
  COHORT_ASSIGN_OR_RETURN(const Ballot all,
                          call.Vote(rendezvous, std::move(ballot), alike.status()));
  for (const auto& [key, rank] : all.maxima()) {
    if (key.starts_with("dismiss ")) mailbox_->roster().Dismiss(static_cast<int>(rank), Now());
  }
  if (joining && all.MaxOf("no NVLS")) {
    info_.nvls.Update(absl::FailedPreconditionError("the job that this rank joined has no NVLS"));
  }
  known_ = rendezvous->members();
  budget_.Open((*alike)[0], (*alike)[1], info_.nvls.ok());
  return own;
}

}  // namespace cohort::internal
