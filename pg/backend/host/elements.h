#pragma once

#include <mpi.h>

#include <cstddef>

#include "pg/types.h"

namespace cohort::internal {

// MPI has no 16-bit floats, so a reduction works on them as 32-bit ones and rounds once.
DataType ReducedAs(DataType type);

// 16-bit floats, which are only ever moved, count as integers.
MPI_Datatype MpiTypeOf(DataType type);
// An average is a sum until Narrow divides it.
MPI_Op MpiOpOf(ReduceOp op);

// Copies elements of `type` into the form in which they are reduced.
void Widen(const void* from, void* to, size_t count, DataType type);
// The way back, dividing each by `divisor`. Integers round toward zero, as in NCCL.
void Narrow(const void* from, void* to, size_t count, DataType type, int divisor);

}  // namespace cohort::internal
