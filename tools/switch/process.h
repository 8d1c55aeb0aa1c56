#pragma once

#include <string>
#include <string_view>

#include "tools/switch/pool.h"

// What a stand-in library knows of the process that it is loaded into. All of it is thread-safe.
namespace cohort::tools::nvswitch {

// Made at first use and never destroyed, since programs call the driver while they exit.
template <typename T>
T& Immortal() {
  static T* const instance = new T;
  return *instance;
}

// The folder that this library was loaded from, with its last slash.
const std::string& NodeFolder();
Pool& NodePool();

// Tells the user, and makes cohort-switch fail even if the program takes no notice.
void Refuse(std::string_view why);
// The same, for what the process cannot go on after.
[[noreturn]] void RefuseAndExit(std::string_view why);

// The version of the NCCL that the code at `address` belongs to, or 0. Ends the process for one
// that the switch cannot serve.
int NcclVersionAt(const void* address);

// Whether the code at `address` belongs to CUPTI, cuBLAS, NVML or the like.
bool IsNvidiaLibrary(const void* address);

// A function of an already loaded library, or null.
void* FindLoaded(const char* library, const char* symbol);

}  // namespace cohort::tools::nvswitch
