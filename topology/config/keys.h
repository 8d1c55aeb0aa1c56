#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "topology/config/settings.h"

namespace cohort::internal {

// The keys of AllSettings, and what other keys look like beside them. Names are as FoldName gives.
class Keys {
 public:
  // Names up to this long may also be ordinary words.
  static constexpr size_t kShortName = 12;

  Keys();

  // Null for an unknown name.
  const Setting* Find(std::string_view name) const;
  std::vector<std::string> names() const;

  // Whether the name is Megatron's, and so means the same in any program's file.
  bool IsMegatrons(std::string_view name) const;
  // Whether it is a parallel size or a mesh, under any name.
  bool IsSize(std::string_view name) const;

  // Megatron has hundreds of flags, many with names like ours, so only a slip of the finger counts.
  bool IsMisspelling(std::string_view name) const;
  // Whether an unknown name is another program's for a parallel size, such as tp_size.
  bool ResemblesSize(std::string_view name) const;
  // A long name of Megatron's that a text has as a flag or as name=value, or "".
  std::string_view MentionedIn(std::string_view text) const;

 private:
  std::map<std::string_view, const Setting*> index_;
};

}  // namespace cohort::internal
