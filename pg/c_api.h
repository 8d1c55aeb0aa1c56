// Cohort's C API. pg/registry.h and pg/group.h give the contract of each call, under the same name;
// docs/c-api.md has an example. The rules:
//
// - A function that can fail returns a cohort_error, or NULL for success. Free an error with
//   cohort_error_free. After one, the function's outputs are as they were. Nothing throws.
// - Handles are opaque. Each one that a function hands out is the caller's to free, in any order:
//   all may outlive their registry. Every _free function takes NULL. Only cohort_registry_free
//   releases anything but the handle.
// - A struct starts with struct_size, which the caller sets to its sizeof. Zero is the default of
//   every other field. Structs grow at the end, so programs and libraries of different ages work
//   together; a library refuses a field that it does not know unless that field is zero.
// - Strings are UTF-8 and end with a zero. Inputs are copied, and NULL means empty. A `const char*`
//   that is handed out lives as long as its handle; a `char*` is freed with cohort_string_free.
// - `site` says where a resource was asked for, for reports: pass COHORT_HERE.
// - All is safe on any thread, but a handle must not be freed while a call uses it.
#pragma once

// NOLINTBEGIN(modernize-*)
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Rises when something is added. Nothing is ever changed or removed.
#define COHORT_API_VERSION 2
int cohort_api_version(void);
// The library's release, such as "0.1.0".
const char* cohort_version(void);

#define COHORT_INTERNAL_TEXT(text) #text
#define COHORT_INTERNAL_QUOTE(text) COHORT_INTERNAL_TEXT(text)
#define COHORT_HERE __FILE__ ":" COHORT_INTERNAL_QUOTE(__LINE__)

typedef struct cohort_attachment cohort_attachment;
typedef struct cohort_bootstrap cohort_bootstrap;
typedef struct cohort_change cohort_change;
typedef struct cohort_deadline cohort_deadline;
typedef struct cohort_error cohort_error;
typedef struct cohort_group cohort_group;
typedef struct cohort_pending cohort_pending;
typedef struct cohort_registry cohort_registry;
typedef struct cohort_report cohort_report;
typedef struct cohort_witness cohort_witness;

// NVIDIA's handle types, declared here so that this header needs no CUDA toolkit.
struct CUgraph_st;
struct CUgraphExec_st;
struct ncclComm;
typedef struct CUstream_st* cohort_stream;

void cohort_string_free(char* text);

// For a language runtime that is shutting down: from now on no callback that was given to this API
// is called, and whatever needed one fails. Tells whether those that were running returned in time.
bool cohort_stop_callbacks(double wait_seconds);

// Errors.

// The codes of Abseil and gRPC.
typedef int32_t cohort_code;
enum {
  COHORT_OK = 0,
  COHORT_CANCELLED = 1,
  COHORT_UNKNOWN = 2,
  COHORT_INVALID_ARGUMENT = 3,
  COHORT_DEADLINE_EXCEEDED = 4,
  COHORT_NOT_FOUND = 5,
  COHORT_ALREADY_EXISTS = 6,
  COHORT_PERMISSION_DENIED = 7,
  COHORT_RESOURCE_EXHAUSTED = 8,
  COHORT_FAILED_PRECONDITION = 9,
  COHORT_ABORTED = 10,
  COHORT_OUT_OF_RANGE = 11,
  COHORT_UNIMPLEMENTED = 12,
  COHORT_INTERNAL = 13,
  COHORT_UNAVAILABLE = 14,
  COHORT_DATA_LOSS = 15,
  COHORT_UNAUTHENTICATED = 16,
};

// For a callback to return, which hands it over to Cohort.
cohort_error* cohort_error_new(cohort_code code, const char* message);
void cohort_error_free(cohort_error* error);
// These four take NULL, as no error.
cohort_code cohort_error_code(const cohort_error* error);
const char* cohort_error_message(const cohort_error* error);
bool cohort_error_is_stale(const cohort_error* error);
// How many ranks it names as silent or lost. Writes the first `capacity` of them.
size_t cohort_error_absent_ranks(const cohort_error* error, int* ranks, size_t capacity);

// Bootstraps. MPI's is in pg/c_api_mpi.h.

// Where a store's `get` puts the value that it found.
typedef struct cohort_value cohort_value;
cohort_error* cohort_value_set(cohort_value* value, const void* bytes, size_t size);

// A key-value store; see pg/store.h. It is called on a thread of Cohort's, one call at a time.
typedef struct cohort_store {
  size_t struct_size;
  void* context;
  cohort_error* (*set)(void* context, const char* key, const void* bytes, size_t size);
  // Leaves `value` alone if there is no such key. Does not wait for it.
  cohort_error* (*get)(void* context, const char* key, cohort_value* value);
  cohort_error* (*add)(void* context, const char* key, int64_t amount, int64_t* sum);
  cohort_error* (*remove)(void* context, const char* key);
  // Optional. Called once, after the last other call, unless cohort_store_bootstrap fails. That is
  // after the registry's end if a call was stuck then.
  void (*release)(void* context);
} cohort_store;

// A NULL `prefix` means "cohort".
cohort_error* cohort_store_bootstrap(const cohort_store* store, int rank, int size,
                                     const char* prefix, cohort_bootstrap** bootstrap);
// The same on a store that comes with Cohort: "file:///FOLDER" or "redis://HOST:PORT".
cohort_error* cohort_store_bootstrap_at(const char* address, int rank, int size, const char* prefix,
                                        cohort_bootstrap** bootstrap);
// The same two for a process that joins a running job.
cohort_error* cohort_join_bootstrap(const cohort_store* store, const char* prefix,
                                    cohort_bootstrap** bootstrap);
cohort_error* cohort_join_bootstrap_at(const char* address, const char* prefix,
                                       cohort_bootstrap** bootstrap);

typedef struct cohort_launch {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  int32_t local_rank;  // -1 if the launcher does not tell.
  int32_t reserved;
} cohort_launch;

// From the environment that torchrun, srun or an mpirun gives. `name` and `launch` may be NULL.
cohort_error* cohort_environment_bootstrap(const char* name, cohort_launch* launch,
                                           cohort_bootstrap** bootstrap);
// For a bootstrap that was never given to cohort_registry_create.
void cohort_bootstrap_free(cohort_bootstrap* bootstrap);

// Registries.

typedef int32_t cohort_backend;
enum { COHORT_BACKEND_AUTO = 0, COHORT_BACKEND_NCCL = 1, COHORT_BACKEND_HOST = 2 };

typedef int32_t cohort_sharing;
enum { COHORT_SHARING_LANES = 0, COHORT_SHARING_ALL = 1, COHORT_SHARING_NONE = 2 };

// See pg/options.h for these two.
typedef struct cohort_event {
  size_t struct_size;
  double unix_seconds;
  const char* name;
  const char* group;
  const int* ranks;
  size_t rank_count;
  const cohort_error* cause;  // NULL if all went well.
  double elapsed_seconds;
} cohort_event;

typedef struct cohort_options {
  size_t struct_size;
  cohort_backend backend;
  cohort_sharing sharing;
  double deadline_seconds;
  double collective_deadline_seconds;
  // `fault` lives until it returns. `fault_context` must outlive the registry.
  void (*on_fault)(void* fault_context, const cohort_error* fault);
  void* fault_context;
  const cohort_stream* streams;
  size_t stream_count;
  const char* nvls_domain;
  int32_t device;  // Counts only with has_device.
  int32_t keep_idle;
  int32_t max_background;
  int32_t nvls_slots;
  int32_t nvls_reserve;
  bool has_device;
  bool no_watch_streams;
  bool nonblocking;
  bool connect;
  bool lazy;
  bool nvls_refuse_when_short;
  bool nvls_change_environment;
  bool nvls_no_probe;
  int32_t reserved;  // Leaves no padding for a later field to fall into.
  // Its arguments live until it returns. It gets `fault_context` too.
  void (*before_abort)(void* fault_context, const cohort_error* cause,
                       const cohort_group* const* cut_short, size_t count);
  bool nvls_verify;
  bool warm;
  bool contain_faults;
  bool watch_ranks;
  int32_t spares;
  const char* secret;
  const char* dump_folder;
  // `event` lives until it returns. It gets `fault_context` too.
  void (*on_event)(void* fault_context, const cohort_event* event);
  bool no_call_events;  // Leaves out those that would come on the caller's thread.
  bool padding[7];
} cohort_options;

// Takes the bootstrap over, even if it fails. `options` may be NULL.
cohort_error* cohort_registry_create(cohort_bootstrap* bootstrap, const cohort_options* options,
                                     cohort_registry** registry);
// Destroys all that is left, the default group too, which is collective.
void cohort_registry_free(cohort_registry* registry);

// From begin to end, this thread's lifecycle calls share one deadline, `seconds` from now, in place
// of the options'. End each on the thread that began it, the latest first.
cohort_error* cohort_deadline_begin(double seconds, cohort_deadline** deadline);
void cohort_deadline_end(cohort_deadline* deadline);
// False if this thread has none.
bool cohort_deadline_left(double* seconds);

typedef struct cohort_info {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  cohort_backend backend;
  int32_t device;
  const char* backend_reason;
  const char* device_name;
  const char* nccl_version;
  const char* no_nvls_reason;  // NULL if NVLS works on every rank.
  // What this rank has spent on the bootstrap so far.
  int64_t rounds;
  int64_t messages;
  int64_t bytes;
} cohort_info;

cohort_error* cohort_registry_info(const cohort_registry* registry, cohort_info* info);

// Making groups. A layout is text, such as "{tp: 2, pp: 2}" or "{mesh: {row: 2, col: -1}}"; see
// docs/layouts.md.

cohort_error* cohort_initialize(cohort_registry* registry, const char* layout, const char* site);
cohort_error* cohort_initialize_over(cohort_registry* registry, const char* layout,
                                     const int* ranks, size_t rank_count, const char* site);
// Here and below, `report` may be NULL.
cohort_error* cohort_reconfigure(cohort_registry* registry, const char* layout, const char* site,
                                 cohort_report** report);

typedef struct cohort_group_spec {
  size_t struct_size;
  const char* name;
  const char* lane;
  const char* net_name;
  const char* communicator_name;
  int32_t min_ctas;
  int32_t max_ctas;
  int32_t cga_cluster_size;  // Counts only with has_cga_cluster_size, as 0 is a valid size.
  int32_t nvls_priority;
  bool has_cga_cluster_size;
  bool high_priority_stream;
  bool sharp;
  bool cpu;
  int32_t reserved;
  bool deferred;
  bool keep_order;
  bool padding[6];
  // Any options of docs/layouts.md as text, such as "{cta_policy: zero}". They win over those
  // above.
  const char* options;
} cohort_group_spec;

// `spec` may be NULL.
cohort_error* cohort_new_group(cohort_registry* registry, const int* members, size_t member_count,
                               const cohort_group_spec* spec, const char* site,
                               cohort_group** group);

typedef struct cohort_group_request {
  size_t struct_size;
  const int* members;
  size_t member_count;
  const cohort_group_spec* spec;  // May be NULL.
} cohort_group_request;

// Writes a handle for each request, or NULL where this rank is no member.
cohort_error* cohort_new_groups(cohort_registry* registry,
                                const cohort_group_request* const* requests, size_t request_count,
                                const char* site, cohort_group** groups);
// Writes NULL for a negative color.
cohort_error* cohort_split(cohort_registry* registry, const cohort_group* parent, int color,
                           int key, const cohort_group_spec* spec, const char* site,
                           cohort_group** group);
cohort_error* cohort_default_group(cohort_registry* registry, const char* site,
                                   cohort_group** group);
cohort_error* cohort_borrow_nccl(cohort_registry* registry, struct ncclComm* communicator,
                                 const int* members, size_t member_count, const char* name,
                                 const char* site, cohort_group** group);
cohort_error* cohort_borrow_nccl_in_order(cohort_registry* registry, struct ncclComm* communicator,
                                          const int* members, size_t member_count, const char* name,
                                          const char* site, cohort_group** group);
cohort_error* cohort_warm_up(cohort_registry* registry);

// Layouts, without a registry.

// Sets `count` to the size of the group of a kind that holds `rank`, or to 0 if none does, and
// writes its first `capacity` members. `world` counts unless the layout has its own. For a mesh,
// `kind` may be any of its axes joined by "+", whether or not a registry would make that group.
cohort_error* cohort_layout_group(const char* layout, int world, const char* kind, int rank,
                                  int* members, size_t capacity, size_t* count);
// The usual lane of one of Megatron's kinds.
cohort_error* cohort_layout_lane(const char* kind, char** lane);
// The axes with their sizes, and each kind's lane and options, as JSON; see docs/meshes.md. Here
// and below, the axes of Megatron's layout are those of its dense grid.
cohort_error* cohort_layout_describe(const char* layout, int world, char** json);
// Sets `count` to the number of axes, and writes the rank's first `capacity` coordinates.
cohort_error* cohort_layout_coordinates(const char* layout, int world, int rank, int* coordinates,
                                        size_t capacity, size_t* count);
// The rank `steps` further along an axis. Past the edge it is -1, unless the axis is to wrap.
cohort_error* cohort_layout_neighbor(const char* layout, int world, int rank, const char* axis,
                                     int steps, bool wrap, int* neighbor);

// Finding groups.

cohort_error* cohort_find(const cohort_registry* registry, const char* kind_or_name,
                          cohort_group** group);
cohort_error* cohort_find_members(const cohort_registry* registry, const int* members,
                                  size_t member_count, cohort_group** group);
// Sets `count` to the number of live groups, and hands out the first `capacity` of them.
cohort_error* cohort_list_groups(const cohort_registry* registry, cohort_group** groups,
                                 size_t capacity, size_t* count);
// Sets `count` to the number of places, and writes the ranks of the first `capacity`.
cohort_error* cohort_places(const cohort_registry* registry, int* ranks, size_t capacity,
                            size_t* count);

// Using groups.

typedef struct cohort_group_info {
  size_t struct_size;
  const char* name;
  const int* members;  // `size` ranks of the registry, ascending.
  int32_t size;
  int32_t rank;
  int32_t next;
  int32_t previous;
  cohort_backend backend;
  bool stale;
  bool nvls;
  const int* ranks;  // The members by their rank within the group.
} cohort_group_info;

cohort_error* cohort_group_get_info(const cohort_group* group, cohort_group_info* info);
// Another handle on the same group.
cohort_error* cohort_group_copy(const cohort_group* group, cohort_group** copy);
bool cohort_group_equal(const cohort_group* a, const cohort_group* b);
void cohort_group_free(cohort_group* group);
cohort_error* cohort_group_set_collective_deadline(const cohort_group* group, double seconds);
cohort_error* cohort_group_nccl(const cohort_group* group, struct ncclComm** communicator);
cohort_error* cohort_group_stream(const cohort_group* group, cohort_stream* stream);

typedef int32_t cohort_data_type;
enum {
  COHORT_INT8 = 0,
  COHORT_UINT8 = 1,
  COHORT_INT32 = 2,
  COHORT_UINT32 = 3,
  COHORT_INT64 = 4,
  COHORT_UINT64 = 5,
  COHORT_FLOAT16 = 6,
  COHORT_BFLOAT16 = 7,
  COHORT_FLOAT32 = 8,
  COHORT_FLOAT64 = 9,
  COHORT_FLOAT8_E4M3 = 10,
  COHORT_FLOAT8_E5M2 = 11,
};

typedef int32_t cohort_reduce_op;
enum { COHORT_SUM = 0, COHORT_PRODUCT = 1, COHORT_MIN = 2, COHORT_MAX = 3, COHORT_AVERAGE = 4 };

cohort_error* cohort_all_reduce(const cohort_group* group, const void* in, void* out, size_t count,
                                cohort_data_type type, cohort_reduce_op op, cohort_stream stream);
cohort_error* cohort_all_gather(const cohort_group* group, const void* in, void* out, size_t count,
                                cohort_data_type type, cohort_stream stream);
cohort_error* cohort_reduce_scatter(const cohort_group* group, const void* in, void* out,
                                    size_t count, cohort_data_type type, cohort_reduce_op op,
                                    cohort_stream stream);
cohort_error* cohort_broadcast(const cohort_group* group, void* buffer, size_t count,
                               cohort_data_type type, int root, cohort_stream stream);
cohort_error* cohort_reduce(const cohort_group* group, const void* in, void* out, size_t count,
                            cohort_data_type type, cohort_reduce_op op, int root,
                            cohort_stream stream);

// Sums in which each member's input is multiplied by its factor; see pg/types.h.
typedef struct cohort_factor {
  size_t struct_size;
  const void* value;
  bool on_device;
  bool padding[7];
} cohort_factor;

cohort_error* cohort_all_reduce_scaled(const cohort_group* group, const void* in, void* out,
                                       size_t count, cohort_data_type type,
                                       const cohort_factor* factor, cohort_stream stream);
cohort_error* cohort_reduce_scatter_scaled(const cohort_group* group, const void* in, void* out,
                                           size_t count, cohort_data_type type,
                                           const cohort_factor* factor, cohort_stream stream);
cohort_error* cohort_reduce_scaled(const cohort_group* group, const void* in, void* out,
                                   size_t count, cohort_data_type type, const cohort_factor* factor,
                                   int root, cohort_stream stream);

cohort_error* cohort_all_to_all(const cohort_group* group, const void* in, void* out, size_t count,
                                cohort_data_type type, cohort_stream stream);
// Each list has a count for each member.
cohort_error* cohort_all_to_all_v(const cohort_group* group, const void* in,
                                  const size_t* in_counts, void* out, const size_t* out_counts,
                                  cohort_data_type type, cohort_stream stream);
cohort_error* cohort_send(const cohort_group* group, const void* buffer, size_t count,
                          cohort_data_type type, int peer, cohort_stream stream);
cohort_error* cohort_receive(const cohort_group* group, void* buffer, size_t count,
                             cohort_data_type type, int peer, cohort_stream stream);

typedef int32_t cohort_direction;
enum { COHORT_SEND = 0, COHORT_RECEIVE = 1 };

// In an array, all have the same struct_size.
typedef struct cohort_transfer {
  size_t struct_size;
  void* buffer;
  size_t count;
  cohort_direction direction;
  cohort_data_type type;
  int32_t peer;
  int32_t reserved;
} cohort_transfer;

cohort_error* cohort_batch(const cohort_group* group, const cohort_transfer* transfers,
                           size_t transfer_count, cohort_stream stream);
cohort_error* cohort_barrier(const cohort_group* group, cohort_stream stream);
// Waits for the group's work and for `stream`. Read results only if it gives no error.
cohort_error* cohort_synchronize(const cohort_group* group, cohort_stream stream);
cohort_error* cohort_group_finished(const cohort_group* group, bool* finished);
// A negative size, given or agreed, means no replay.
cohort_error* cohort_agree_on_replay(const cohort_group* group, int64_t size, int64_t* agreed);

// Attaching. `attachment` may be NULL where the handle would only serve cohort_release_attachment.

cohort_error* cohort_attach_graph(cohort_registry* registry, cohort_group* const* groups,
                                  size_t group_count, struct CUgraph_st* graph,
                                  struct CUgraphExec_st* executable, const char* name,
                                  const char* site, cohort_attachment** attachment);
// `release` is called once, or never if this fails.
cohort_error* cohort_attach_callback(cohort_registry* registry, cohort_group* const* groups,
                                     size_t group_count, cohort_error* (*release)(void* context),
                                     void* context, const char* name, const char* site,
                                     cohort_attachment** attachment);
cohort_error* cohort_register_buffer(cohort_registry* registry, cohort_group* const* groups,
                                     size_t group_count, void* buffer, size_t bytes,
                                     const char* site, cohort_attachment** attachment);
cohort_error* cohort_register_window(cohort_registry* registry, cohort_group* const* groups,
                                     size_t group_count, void* buffer, size_t bytes,
                                     const char* site, cohort_attachment** attachment);
cohort_error* cohort_allocate_symmetric(cohort_registry* registry, const cohort_group* group,
                                        size_t bytes, const char* site, cohort_attachment** buffer);
cohort_error* cohort_new_staging(cohort_registry* registry, size_t capacity, const char* site,
                                 cohort_attachment** staging);

typedef struct cohort_symmetric_view {
  size_t struct_size;
  void* local;
  void* const* peers;
  size_t peer_count;
  void* multicast;
  size_t bytes;
} cohort_symmetric_view;

cohort_error* cohort_symmetric_get_view(const cohort_attachment* buffer,
                                        cohort_symmetric_view* view);
cohort_error* cohort_staging_copy(const cohort_attachment* staging, void* destination,
                                  const void* source, size_t bytes, cohort_stream stream);
bool cohort_attachment_is_stale(const cohort_attachment* attachment);
void cohort_attachment_free(cohort_attachment* attachment);

// Tearing down. A teardown carries on past errors and puts them in its report. Only if `report` is
// NULL does it return one, for a report that is not clean.

cohort_error* cohort_destroy(cohort_registry* registry, cohort_report** report);
cohort_error* cohort_release_groups(cohort_registry* registry, cohort_group* const* groups,
                                    size_t group_count, cohort_report** report);
cohort_error* cohort_release_attachment(cohort_registry* registry,
                                        const cohort_attachment* attachment,
                                        cohort_report** report);
cohort_error* cohort_recycle(cohort_registry* registry, cohort_report** report);
cohort_error* cohort_recycle_groups(cohort_registry* registry, cohort_group* const* groups,
                                    size_t group_count, cohort_report** report);
cohort_error* cohort_abort(cohort_registry* registry, const char* reason, cohort_report** report);
cohort_error* cohort_abort_groups(cohort_registry* registry, cohort_group* const* groups,
                                  size_t group_count, const char* reason, cohort_report** report);

cohort_error* cohort_destroy_in_background(cohort_registry* registry, cohort_pending** pending);
cohort_error* cohort_release_in_background(cohort_registry* registry, cohort_group* const* groups,
                                           size_t group_count, cohort_pending** pending);
cohort_error* cohort_recycle_in_background(cohort_registry* registry, cohort_pending** pending);
cohort_error* cohort_recycle_groups_in_background(cohort_registry* registry,
                                                  cohort_group* const* groups, size_t group_count,
                                                  cohort_pending** pending);
bool cohort_pending_is_done(const cohort_pending* pending);
cohort_error* cohort_pending_wait(const cohort_pending* pending, cohort_report** report);
void cohort_pending_free(cohort_pending* pending);

// Changing the ranks. A NULL `layout` keeps the latest, and `change` may be NULL.

cohort_error* cohort_recover(cohort_registry* registry, const char* layout, const char* site,
                             cohort_change** change);
cohort_error* cohort_admit(cohort_registry* registry, const char* layout, const char* site,
                           cohort_change** change);
cohort_error* cohort_leave(cohort_registry* registry, cohort_report** report);
cohort_error* cohort_stand_by(cohort_registry* registry, const char* site, cohort_change** change);

typedef struct cohort_change_info {
  size_t struct_size;
  const int* places;
  const int* spares;
  const int* lost;
  const int* left;
  const int* entered;
  size_t places_count;
  size_t spares_count;
  size_t lost_count;
  size_t left_count;
  size_t entered_count;
  double silence_seconds;
  int32_t place;  // -1 without one.
  bool rebuilt;
  bool padding[3];
} cohort_change_info;

cohort_error* cohort_change_get_info(const cohort_change* change, cohort_change_info* info);
cohort_error* cohort_change_get_report(const cohort_change* change, cohort_report** report);
void cohort_change_free(cohort_change* change);

// Recovering by hand, and sleeping.

cohort_error* cohort_roll_call(cohort_registry* registry);
cohort_error* cohort_shrink(cohort_registry* registry, const cohort_group* group, const int* lost,
                            size_t lost_count, const char* site, cohort_group** shrunk);

typedef int32_t cohort_suspend_mode;
enum { COHORT_KEEP_COMMUNICATORS = 0, COHORT_RELEASE_COMMUNICATORS = 1 };

cohort_error* cohort_suspend(cohort_registry* registry, cohort_suspend_mode mode,
                             const char* const* names, size_t name_count, cohort_report** report);
cohort_error* cohort_resume(cohort_registry* registry);

// Looking inside.

cohort_error* cohort_inventory(const cohort_registry* registry, cohort_report** report);
cohort_error* cohort_dump(const cohort_registry* registry, char** json);
cohort_error* cohort_trace(const cohort_registry* registry, char** json);

// Reports; see pg/report.h.

typedef int32_t cohort_outcome;
enum {
  COHORT_OUTCOME_RELEASED = 0,
  COHORT_OUTCOME_ABORTED = 1,
  COHORT_OUTCOME_STRANDED = 2,
  COHORT_OUTCOME_HELD = 3,
  COHORT_OUTCOME_IDLE = 4,
  COHORT_OUTCOME_ASLEEP = 5,
  COHORT_OUTCOME_RELEASING = 6,
};

typedef struct cohort_report_info {
  size_t struct_size;
  size_t item_count;
  const cohort_error* forced;  // These two belong to the report, and may be NULL.
  const cohort_error* error;
  double elapsed_seconds;
  bool clean;
  bool padding[7];
  // Under the option nvls_verify, one of these two is set. The error belongs to the report.
  const cohort_error* unchecked;
  bool verified;
  bool more_padding[7];
} cohort_report_info;

typedef struct cohort_report_item {
  size_t struct_size;
  const char* kind;
  const char* name;
  const char* site;
  const char* detail;
  const char* const* groups;
  size_t group_count;
  size_t bytes;
  double made_in_seconds;
  cohort_outcome outcome;
  int32_t slots;
} cohort_report_item;

// Makes a report of info->item_count items, for a caller that adds to those of a registry.
cohort_error* cohort_report_create(const cohort_report_info* info,
                                   const cohort_report_item* const* items, cohort_report** report);
cohort_error* cohort_report_get_info(const cohort_report* report, cohort_report_info* info);
cohort_error* cohort_report_get_item(const cohort_report* report, size_t index,
                                     cohort_report_item* item);
cohort_error* cohort_report_to_string(const cohort_report* report, char** text);
cohort_error* cohort_report_to_json(const cohort_report* report, char** json);
void cohort_report_free(cohort_report* report);

// The witness counts what the driver and the process really hold, whoever asked for it.

typedef struct cohort_resource {
  size_t struct_size;
  const char* name;  // For machines; it never changes.
  const char* label;
  int64_t noise;  // How far it may move without a leak. Zero for an exact count.
  bool bytes;
  bool cumulative;  // A running total, whose growth is no leak.
} cohort_resource;

// Resources are numbered from 0.
size_t cohort_resource_count(void);
cohort_error* cohort_resource_get(size_t index, cohort_resource* resource);

// GPU memory in use is read from `device`, unless that is negative.
cohort_error* cohort_witness_create(int device, cohort_witness** witness);
// Writes the first `capacity` counts. One that is unavailable is COHORT_NO_COUNT.
#define COHORT_NO_COUNT INT64_MIN
cohort_error* cohort_witness_take(const cohort_witness* witness, int64_t* counts, size_t capacity);
void cohort_witness_free(cohort_witness* witness);

// Judges a resource's counts, one after each cycle: `per_cycle` is what a cycle adds, or 0 if they
// are flat. Too short a series is an error that says how long it must be.
cohort_error* cohort_judge_growth(size_t resource, const int64_t* series, size_t length,
                                  double* per_cycle);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)
