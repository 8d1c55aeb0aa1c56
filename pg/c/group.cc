// Groups and their collectives.
#include "pg/c/handles.h"

namespace cohort::internal {
namespace {

static_assert(COHORT_UINT8 == int{kUint8} && COHORT_INT32 == int{kInt32} &&
              COHORT_UINT32 == int{kUint32} && COHORT_INT64 == int{kInt64} &&
              COHORT_UINT64 == int{kUint64} && COHORT_FLOAT16 == int{kFloat16} &&
              COHORT_BFLOAT16 == int{kBfloat16} && COHORT_FLOAT32 == int{kFloat32} &&
              COHORT_FLOAT64 == int{kFloat64} && COHORT_FLOAT8_E4M3 == int{kFloat8E4M3} &&
              COHORT_FLOAT8_E5M2 == int{kFloat8E5M2});
static_assert(COHORT_PRODUCT == int{kProduct} && COHORT_MIN == int{kMin} &&
              COHORT_MAX == int{kMax} && COHORT_AVERAGE == int{kAverage});

cohort_error* OnGroup(const cohort_group* group,
                      absl::FunctionRef<absl::Status(const Group&)> body) {
  return Guard([&] {
    COHORT_REQUIRE(group);
    return body(group->group);
  });
}

cohort_error* Move(const cohort_group* group, cohort_data_type type,
                   absl::FunctionRef<absl::Status(const Group&, DataType)> body) {
  return OnGroup(group, [&](const Group& self) {
    COHORT_RETURN_IF_ERROR(CheckRange(type, COHORT_FLOAT8_E5M2, "cohort_data_type"));
    return body(self, static_cast<DataType>(type));
  });
}

cohort_error* Combine(const cohort_group* group, cohort_data_type type, cohort_reduce_op op,
                      absl::FunctionRef<absl::Status(const Group&, DataType, ReduceOp)> body) {
  return Move(group, type, [&](const Group& self, DataType element) {
    COHORT_RETURN_IF_ERROR(CheckRange(op, COHORT_AVERAGE, "cohort_reduce_op"));
    return body(self, element, static_cast<ReduceOp>(op));
  });
}

cohort_error* Scale(const cohort_group* group, cohort_data_type type, const cohort_factor* factor,
                    absl::FunctionRef<absl::Status(const Group&, DataType, Factor)> body) {
  return Move(group, type, [&](const Group& self, DataType element) {
    COHORT_ASSIGN_OR_RETURN(const auto from, ReadStruct<cohort_factor>(factor, "cohort_factor"));
    return body(self, element, {from.value, from.on_device});
  });
}

absl::StatusOr<std::vector<Transfer>> ToTransfers(const cohort_transfer* transfers, size_t count) {
  std::vector<Transfer> result;
  if (count == 0) return result;
  COHORT_ASSIGN_OR_RETURN(const size_t stride, StructSize(transfers, "cohort_transfer"));
  for (size_t i = 0; i < count; ++i) {
    const char* given = reinterpret_cast<const char*>(transfers) + i * stride;
    COHORT_ASSIGN_OR_RETURN(const size_t size, StructSize(given, "cohort_transfer"));
    if (size != stride) return absl::InvalidArgumentError("all transfers need one struct_size");
    COHORT_ASSIGN_OR_RETURN(const auto from, ReadStruct<cohort_transfer>(given, "cohort_transfer"));
    COHORT_RETURN_IF_ERROR(CheckRange(from.direction, COHORT_RECEIVE, "cohort_direction"));
    COHORT_RETURN_IF_ERROR(CheckRange(from.type, COHORT_FLOAT8_E5M2, "cohort_data_type"));
    result.push_back({from.direction == COHORT_SEND ? Transfer::kSend : Transfer::kReceive,
                      from.buffer, from.count, static_cast<DataType>(from.type), from.peer});
  }
  return result;
}

}  // namespace
}  // namespace cohort::internal

using namespace cohort;            // NOLINT(google-build-using-namespace)
using namespace cohort::internal;  // NOLINT(google-build-using-namespace)

cohort_error* cohort_group_get_info(const cohort_group* group, cohort_group_info* info) {
  return OnGroup(group, [&](const Group& self) {
    return WriteStruct({.struct_size = 0,
                        .name = self.name().c_str(),
                        .members = group->members.data(),
                        .size = self.size(),
                        .rank = self.rank(),
                        .next = self.next(),
                        .previous = self.previous(),
                        .backend = static_cast<cohort_backend>(self.backend()),
                        .stale = self.stale(),
                        .nvls = self.nvls(),
                        .ranks = group->ranks.data()},
                       info, "cohort_group_info");
  });
}

cohort_error* cohort_group_copy(const cohort_group* group, cohort_group** copy) {
  return OnGroup(group, [&](const Group& self) {
    COHORT_REQUIRE(copy);
    return HandOutGroup(self, copy);
  });
}

bool cohort_group_equal(const cohort_group* a, const cohort_group* b) {
  return a != nullptr && b != nullptr && a->group == b->group;
}

void cohort_group_free(cohort_group* group) { delete group; }

cohort_error* cohort_group_set_collective_deadline(const cohort_group* group, double seconds) {
  return OnGroup(group, [&](const Group& self) {
    return self.SetCollectiveDeadline(seconds > 0 ? absl::Seconds(seconds) : absl::ZeroDuration());
  });
}

cohort_error* cohort_group_nccl(const cohort_group* group, ncclComm** communicator) {
  return OnGroup(group, [&](const Group& self) {
    COHORT_REQUIRE(communicator);
    COHORT_ASSIGN_OR_RETURN(*communicator, self.nccl());
    return absl::OkStatus();
  });
}

cohort_error* cohort_group_stream(const cohort_group* group, cohort_stream* stream) {
  return OnGroup(group, [&](const Group& self) {
    COHORT_REQUIRE(stream);
    COHORT_ASSIGN_OR_RETURN(*stream, self.stream());
    return absl::OkStatus();
  });
}

cohort_error* cohort_all_reduce(const cohort_group* group, const void* in, void* out, size_t count,
                                cohort_data_type type, cohort_reduce_op op, cohort_stream stream) {
  return Combine(group, type, op, [&](const Group& self, DataType element, ReduceOp how) {
    return self.AllReduce(in, out, count, element, how, stream);
  });
}

cohort_error* cohort_all_gather(const cohort_group* group, const void* in, void* out, size_t count,
                                cohort_data_type type, cohort_stream stream) {
  return Move(group, type, [&](const Group& self, DataType element) {
    return self.AllGather(in, out, count, element, stream);
  });
}

cohort_error* cohort_reduce_scatter(const cohort_group* group, const void* in, void* out,
                                    size_t count, cohort_data_type type, cohort_reduce_op op,
                                    cohort_stream stream) {
  return Combine(group, type, op, [&](const Group& self, DataType element, ReduceOp how) {
    return self.ReduceScatter(in, out, count, element, how, stream);
  });
}

cohort_error* cohort_broadcast(const cohort_group* group, void* buffer, size_t count,
                               cohort_data_type type, int root, cohort_stream stream) {
  return Move(group, type, [&](const Group& self, DataType element) {
    return self.Broadcast(buffer, count, element, root, stream);
  });
}

cohort_error* cohort_reduce(const cohort_group* group, const void* in, void* out, size_t count,
                            cohort_data_type type, cohort_reduce_op op, int root,
                            cohort_stream stream) {
  return Combine(group, type, op, [&](const Group& self, DataType element, ReduceOp how) {
    return self.Reduce(in, out, count, element, how, root, stream);
  });
}

cohort_error* cohort_all_reduce_scaled(const cohort_group* group, const void* in, void* out,
                                       size_t count, cohort_data_type type,
                                       const cohort_factor* factor, cohort_stream stream) {
  return Scale(group, type, factor, [&](const Group& self, DataType element, Factor by) {
    return self.AllReduce(in, out, count, element, by, stream);
  });
}

cohort_error* cohort_reduce_scatter_scaled(const cohort_group* group, const void* in, void* out,
                                           size_t count, cohort_data_type type,
                                           const cohort_factor* factor, cohort_stream stream) {
  return Scale(group, type, factor, [&](const Group& self, DataType element, Factor by) {
    return self.ReduceScatter(in, out, count, element, by, stream);
  });
}

cohort_error* cohort_reduce_scaled(const cohort_group* group, const void* in, void* out,
                                   size_t count, cohort_data_type type, const cohort_factor* factor,
                                   int root, cohort_stream stream) {
  return Scale(group, type, factor, [&](const Group& self, DataType element, Factor by) {
    return self.Reduce(in, out, count, element, by, root, stream);
  });
}

cohort_error* cohort_all_to_all(const cohort_group* group, const void* in, void* out, size_t count,
                                cohort_data_type type, cohort_stream stream) {
  return Move(group, type, [&](const Group& self, DataType element) {
    return self.AllToAll(in, out, count, element, stream);
  });
}

cohort_error* cohort_all_to_all_v(const cohort_group* group, const void* in,
                                  const size_t* in_counts, void* out, const size_t* out_counts,
                                  cohort_data_type type, cohort_stream stream) {
  return Move(group, type, [&](const Group& self, DataType element) {
    COHORT_REQUIRE(in_counts);
    COHORT_REQUIRE(out_counts);
    const size_t size = self.size();
    return self.AllToAll(in, {in_counts, size}, out, {out_counts, size}, element, stream);
  });
}

cohort_error* cohort_send(const cohort_group* group, const void* buffer, size_t count,
                          cohort_data_type type, int peer, cohort_stream stream) {
  return Move(group, type, [&](const Group& self, DataType element) {
    return self.Send(buffer, count, element, peer, stream);
  });
}

cohort_error* cohort_receive(const cohort_group* group, void* buffer, size_t count,
                             cohort_data_type type, int peer, cohort_stream stream) {
  return Move(group, type, [&](const Group& self, DataType element) {
    return self.Receive(buffer, count, element, peer, stream);
  });
}

cohort_error* cohort_batch(const cohort_group* group, const cohort_transfer* transfers,
                           size_t transfer_count, cohort_stream stream) {
  return OnGroup(group, [&](const Group& self) {
    COHORT_ASSIGN_OR_RETURN(const auto list, ToTransfers(transfers, transfer_count));
    return self.Batch(list, stream);
  });
}

cohort_error* cohort_barrier(const cohort_group* group, cohort_stream stream) {
  return OnGroup(group, [&](const Group& self) { return self.Barrier(stream); });
}

cohort_error* cohort_synchronize(const cohort_group* group, cohort_stream stream) {
  return OnGroup(group, [&](const Group& self) { return self.Synchronize(stream); });
}

cohort_error* cohort_group_finished(const cohort_group* group, bool* finished) {
  return OnGroup(group, [&](const Group& self) {
    COHORT_REQUIRE(finished);
    COHORT_ASSIGN_OR_RETURN(*finished, self.Finished());
    return absl::OkStatus();
  });
}

cohort_error* cohort_agree_on_replay(const cohort_group* group, int64_t size, int64_t* agreed) {
  return OnGroup(group, [&](const Group& self) {
    COHORT_REQUIRE(agreed);
    COHORT_ASSIGN_OR_RETURN(const std::optional<int64_t> result,
                            self.AgreeOnReplay(size < 0 ? std::nullopt : std::optional(size)));
    *agreed = result.value_or(-1);
    return absl::OkStatus();
  });
}
