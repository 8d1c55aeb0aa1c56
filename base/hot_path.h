#pragma once

// A collective usually finds the processor's caches cold, so each page and line of code that it
// touches costs more than its instructions do. These keep its path in one short stretch.

// Placed beside the others. Not every linker does that for gnu::hot.
#define COHORT_HOT_ENTRY [[gnu::section("cohort_hot")]]
// The same, with all that it calls inlined.
#define COHORT_HOT COHORT_HOT_ENTRY [[gnu::flatten]]
// Called from that path, but seldom.
#define COHORT_COLD [[gnu::cold, gnu::noinline]]
