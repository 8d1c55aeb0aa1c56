#pragma once

#include "tools/doctor/diagnosis.h"
#include "tools/doctor/dumps.h"

namespace cohort::tools::doctor {

// Says who waits for whom: the likely causes first, then the waits, nearest to a cause first.
Diagnosis Explain(const Dumps& dumps);

}  // namespace cohort::tools::doctor
