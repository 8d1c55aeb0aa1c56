#include "gpu/library.h"

#include <dlfcn.h>
#include <link.h>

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

}  // namespace cohort::gpu
