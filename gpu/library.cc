#include "gpu/library.h"

#include <dlfcn.h>
#include <link.h>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace cohort::gpu {

absl::StatusOr<Library> Library::Open(const char* soname) {
  if (void* handle = dlopen(soname, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)) return Library(handle);
  return absl::UnavailableError(absl::StrCat("cannot load ", soname, " (", dlerror(),
                                             "); install it or add its folder to LD_LIBRARY_PATH"));
}

void* Library::Find(const char* name) const { return dlsym(handle_, name); }

std::string Library::path() const {
  link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}

std::optional<int> NumberIn(const absl::Status& status, std::string_view payload) {
  const std::optional<absl::Cord> text = status.GetPayload(payload);
  int number = 0;
  if (!text || !absl::SimpleAtoi(std::string(*text), &number)) return std::nullopt;
  return number;
}

}  // namespace cohort::gpu
