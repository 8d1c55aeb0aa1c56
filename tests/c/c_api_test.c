// The C API from C, on two ranks: over MPI on the host backend, or over a store on the simulator.
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "pg/c_api_mpi.h"

#define EXPECT(condition) Expect(condition, #condition, __LINE__)
#define OK(call) Fails(call, COHORT_OK, "", __LINE__)
#define FAILS(call, code, text) Fails(call, code, text, __LINE__)
#define SIZED(type, ...) ((type){.struct_size = sizeof(type), __VA_ARGS__})

static int rank;
static bool on_host;
static int stores_released;

static void Expect(bool holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: rank %d: %s\n", __FILE__, line, rank, text);
  _exit(1);
}

static void Fails(cohort_error* error, cohort_code code, const char* text, int line) {
  const char* message = cohort_error_message(error);
  Expect(cohort_error_code(error) == code && strstr(message, text) != NULL,
         error == NULL ? "no error" : message, line);
  cohort_error_free(error);
}

// A store with a file for each key, in the folder that is its context. An empty file is no key.

enum { kLongest = 1 << 16 };

static int Lock(const char* folder, const char* key) {
  char path[1024];
  const int start = snprintf(path, sizeof path, "%s/", folder);
  snprintf(path + start, sizeof path - start, "%s", key);
  for (char* slash = path + start; (slash = strchr(slash, '/')) != NULL;) *slash = '%';
  const int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  EXPECT(file >= 0 && flock(file, LOCK_EX) == 0);
  return file;
}

static cohort_error* Set(void* folder, const char* key, const void* bytes, size_t size) {
  const int file = Lock(folder, key);
  EXPECT(size < kLongest && ftruncate(file, 0) == 0 && write(file, bytes, size) == (ssize_t)size);
  close(file);
  return NULL;
}

static cohort_error* Get(void* folder, const char* key, cohort_value* value) {
  char bytes[kLongest];
  const int file = Lock(folder, key);
  const ssize_t size = read(file, bytes, sizeof bytes);
  close(file);
  return size > 0 ? cohort_value_set(value, bytes, size) : NULL;
}

static cohort_error* Add(void* folder, const char* key, int64_t amount, int64_t* sum) {
  const int file = Lock(folder, key);
  if (read(file, sum, sizeof *sum) <= 0) *sum = 0;
  *sum += amount;
  EXPECT(pwrite(file, sum, sizeof *sum, 0) == sizeof *sum);
  close(file);
  return NULL;
}

static cohort_error* Remove(void* folder, const char* key) { return Set(folder, key, "", 0); }

static void ReleaseStore(void* folder) {
  (void)folder;
  ++stores_released;
}

static cohort_bootstrap* NewBootstrap(void) {
  cohort_bootstrap* bootstrap = NULL;
  const cohort_store store =
      SIZED(cohort_store, .context = getenv("TMPDIR"), .set = Set, .get = Get, .add = Add,
            .remove = Remove, .release = ReleaseStore);
  OK(on_host ? cohort_mpi_bootstrap(MPI_COMM_WORLD, &bootstrap)
             : cohort_store_bootstrap(&store, rank, 2, NULL, &bootstrap));
  return bootstrap;
}

static cohort_error* CountRelease(void* count) {
  ++*(int*)count;
  return NULL;
}

static cohort_error* FailRelease(void* message) {
  return cohort_error_new(COHORT_DATA_LOSS, message);
}

static void TestCycles(cohort_registry* registry) {
  for (int cycle = 0; cycle < 3; ++cycle) {
    cohort_group* tp = NULL;
    OK(cohort_initialize(registry, "{tp: 2}", "here"));
    OK(cohort_find(registry, "tp", &tp));
    cohort_group_info info = {.struct_size = sizeof info};
    OK(cohort_group_get_info(tp, &info));
    EXPECT(info.size == 2 && info.rank == rank && info.members[1] == 1 && !info.stale);
    OK(cohort_barrier(tp, NULL));

    int released = 0;
    cohort_attachment* hook = NULL;
    OK(cohort_attach_callback(registry, &tp, 1, CountRelease, &released, "hook", "there", &hook));
    cohort_report* report = NULL;
    OK(cohort_destroy(registry, &report));
    EXPECT(released == 1 && cohort_attachment_is_stale(hook));
    cohort_report_info summary = {.struct_size = sizeof summary};
    cohort_report_item item = {.struct_size = sizeof item};
    OK(cohort_report_get_info(report, &summary));
    OK(cohort_report_get_item(report, 0, &item));
    EXPECT(summary.clean && summary.forced == NULL && item.outcome == COHORT_OUTCOME_RELEASED);
    EXPECT(strcmp(item.site, "there") == 0 && strcmp(item.groups[0], "tp") == 0);
    FAILS(cohort_report_get_item(report, summary.item_count, &item), COHORT_OUT_OF_RANGE, "item");
    char* json = NULL;
    OK(cohort_report_to_json(report, &json));
    EXPECT(strstr(json, "hook") != NULL);

    cohort_error* error = cohort_barrier(tp, NULL);
    EXPECT(cohort_error_is_stale(error));
    cohort_error_free(error);
    cohort_string_free(json);
    cohort_report_free(report);
    cohort_attachment_free(hook);
    cohort_group_free(tp);
  }
}

static void TestHostCollectives(cohort_registry* registry, cohort_group* group) {
  int32_t value = rank + 1, other = 0, both[2] = {0, 0};
  OK(cohort_all_gather(group, &value, both, 1, COHORT_INT32, NULL));
  OK(cohort_reduce_scatter(group, both, &other, 1, COHORT_INT32, COHORT_SUM, NULL));
  EXPECT(both[0] == 1 && both[1] == 2 && other == 2 * value);
  const cohort_transfer swap[] = {
      SIZED(cohort_transfer, .buffer = &value, .count = 1, .type = COHORT_INT32, .peer = 1 - rank),
      SIZED(cohort_transfer, .buffer = &other, .count = 1, .type = COHORT_INT32, .peer = 1 - rank,
            .direction = COHORT_RECEIVE)};
  OK(cohort_batch(group, swap, 2, NULL));
  EXPECT(other == 2 - rank);

  MPI_Comm comm = MPI_COMM_NULL;
  cohort_group* borrowed = NULL;
  OK(cohort_group_mpi(group, &comm));
  EXPECT(comm != MPI_COMM_NULL && comm != MPI_COMM_WORLD);
  OK(cohort_borrow_mpi(registry, MPI_COMM_WORLD, (int[]){0, 1}, 2, NULL, NULL, &borrowed));
  OK(cohort_all_reduce(borrowed, &value, &value, 1, COHORT_INT32, COHORT_MAX, NULL));
  EXPECT(value == 2 && !cohort_group_equal(group, borrowed));
  OK(cohort_release_groups(registry, &borrowed, 1, NULL));
  cohort_group_free(borrowed);
}

static int64_t Count(const cohort_witness* witness, const char* name) {
  int64_t counts[64];
  OK(cohort_witness_take(witness, counts, 64));
  cohort_resource resource = {.struct_size = sizeof resource};
  for (size_t i = 0;; ++i) {
    OK(cohort_resource_get(i, &resource));
    if (strcmp(resource.name, name) == 0) return counts[i];
  }
}

static void TestSymmetricMemory(cohort_registry* registry, cohort_group* group) {
  cohort_witness* witness = NULL;
  cohort_attachment* buffer = NULL;
  OK(cohort_witness_create(-1, &witness));
  OK(cohort_allocate_symmetric(registry, group, 100, COHORT_HERE, &buffer));
  cohort_symmetric_view view = {.struct_size = sizeof view};
  OK(cohort_symmetric_get_view(buffer, &view));
  EXPECT(view.peer_count == 2 && view.peers[rank] == view.local && view.bytes >= 100);
  FAILS(cohort_staging_copy(buffer, view.local, "x", 1, NULL), COHORT_INVALID_ARGUMENT, "staging");
  EXPECT(Count(witness, "multicast_bindings") == 1);
  OK(cohort_release_attachment(registry, buffer, NULL));
  EXPECT(Count(witness, "multicast_bindings") == 0);
  cohort_attachment_free(buffer);
  cohort_witness_free(witness);
}

static void TestStructsOfOtherAges(cohort_registry* registry) {
  cohort_info older = {.struct_size = offsetof(cohort_info, backend), .backend = 77};
  OK(cohort_registry_info(registry, &older));
  EXPECT(older.size == 2 && older.backend == 77);

  struct {
    cohort_group_spec spec;
    int64_t later;
  } newer = {.spec = {.struct_size = sizeof newer, .name = "newer"}, .later = 1};
  cohort_group *group = NULL, *found = NULL;
  FAILS(cohort_new_group(registry, &rank, 1, &newer.spec, NULL, &group), COHORT_UNIMPLEMENTED,
        "upgrade");
  newer.later = 0;
  OK(cohort_new_group(registry, &rank, 1, &newer.spec, NULL, &group));
  OK(cohort_find(registry, "newer", &found));
  EXPECT(cohort_group_equal(group, found));
  cohort_group_free(group);
  cohort_group_free(found);

  cohort_info unset = {0};
  FAILS(cohort_registry_info(registry, &unset), COHORT_INVALID_ARGUMENT, "sizeof(cohort_info)");
}

static void TestMistakes(cohort_registry* registry, cohort_group* group) {
  const cohort_code invalid = COHORT_INVALID_ARGUMENT;
  cohort_registry* none = NULL;
  FAILS(cohort_initialize(NULL, "", NULL), invalid, "`registry` must not be NULL");
  FAILS(cohort_initialize(registry, "{tq: 2}", NULL), invalid, "tq");
  FAILS(cohort_initialize(registry, "{tp: 3}", NULL), invalid, "dense-size");
  FAILS(cohort_new_group(registry, &rank, 1, NULL, NULL, NULL), invalid, "`group`");
  FAILS(cohort_all_reduce(group, &rank, &rank, 1, 99, COHORT_SUM, NULL), invalid, "data_type");
  FAILS(cohort_all_reduce(group, &rank, &rank, 1, COHORT_INT32, -1, NULL), invalid, "reduce_op");
  FAILS(cohort_registry_create(NewBootstrap(), &SIZED(cohort_options, .backend = 9), &none),
        invalid, "cohort_backend");
  EXPECT(none == NULL);

  // Without a report to put it in, a release that failed is the call's error.
  cohort_attachment* hook = NULL;
  OK(cohort_attach_callback(registry, &group, 1, FailRelease, "torn", NULL, NULL, &hook));
  FAILS(cohort_release_attachment(registry, hook, NULL), COHORT_DATA_LOSS, "torn");
  cohort_attachment_free(hook);
}

// LeakSanitizer is what sees whether these handles are freed.
static void TestUnusedHandles(cohort_registry* registry) {
  cohort_bootstrap_free(NewBootstrap());
  cohort_pending* pending = NULL;
  OK(cohort_destroy_in_background(registry, &pending));
  OK(cohort_pending_wait(pending, NULL));
  EXPECT(cohort_pending_is_done(pending));
  cohort_pending_free(pending);
}

static void TestCallbacksCanBeStopped(void) {
  int released = 0;
  cohort_registry* registry = NULL;
  cohort_group* group = NULL;
  OK(cohort_registry_create(NewBootstrap(), NULL, &registry));
  OK(cohort_new_group(registry, &rank, 1, NULL, NULL, &group));
  OK(cohort_attach_callback(registry, &group, 1, CountRelease, &released, NULL, NULL, NULL));
  EXPECT(cohort_stop_callbacks(1));
  FAILS(cohort_destroy(registry, NULL), COHORT_UNAVAILABLE, "callbacks have stopped");
  EXPECT(released == 0);
  cohort_group_free(group);
  cohort_registry_free(registry);
}

// Both bootstraps that need no callback.
static void TestStoresInTheBox(void) {
  char address[1024];
  snprintf(address, sizeof address, "file://%s/box", getenv("SIM_STATE"));
  cohort_bootstrap* bootstraps[2] = {NULL, NULL};
  cohort_launch launch = {.struct_size = sizeof launch};
  FAILS(cohort_store_bootstrap_at(NULL, rank, 2, NULL, &bootstraps[0]), COHORT_INVALID_ARGUMENT,
        "file:///");
  OK(cohort_store_bootstrap_at(address, rank, 2, NULL, &bootstraps[0]));
  OK(cohort_environment_bootstrap(NULL, &launch, &bootstraps[1]));
  EXPECT(launch.rank == rank && launch.size == 2 && launch.local_rank == rank);
  for (int i = 0; i < 2; ++i) {
    cohort_registry* registry = NULL;
    OK(cohort_registry_create(bootstraps[i], NULL, &registry));
    OK(cohort_initialize(registry, "{tp: 2}", NULL));
    OK(cohort_destroy(registry, NULL));
    cohort_registry_free(registry);
  }
}

static void CountAdmits(void* count, const cohort_event* event) {
  *(int*)count += strcmp(event->name, "Admit") == 0 && event->cause == NULL;
}

static void TestOrderRecyclingAndChanges(void) {
  int admits = 0;
  cohort_registry* registry = NULL;
  OK(cohort_registry_create(NewBootstrap(),
                            &SIZED(cohort_options, .keep_idle = 4, .watch_ranks = true,
                                   .on_event = CountAdmits, .fault_context = &admits),
                            &registry));
  const cohort_group_request* requests[] = {
      &SIZED(cohort_group_request, .members = (int[]){1, 0}, .member_count = 2,
             .spec = &SIZED(cohort_group_spec, .keep_order = true)),
      &SIZED(cohort_group_request, .members = (int[]){0}, .member_count = 1)};
  cohort_group* groups[2] = {NULL, NULL};
  cohort_group* part = NULL;
  cohort_group_info info = {.struct_size = sizeof info};
  OK(cohort_new_groups(registry, requests, 2, NULL, groups));
  OK(cohort_group_get_info(groups[0], &info));
  EXPECT(info.rank == 1 - rank && info.ranks[0] == 1 && (groups[1] != NULL) == (rank == 0));
  OK(cohort_split(registry, groups[0], rank - 1, 0, NULL, NULL, &part));
  EXPECT((part != NULL) == (rank == 1));
  OK(cohort_recycle(registry, NULL));
  FAILS(cohort_barrier(groups[0], NULL), COHORT_FAILED_PRECONDITION, "stale");
  cohort_group_free(groups[0]);
  cohort_group_free(groups[1]);
  cohort_group_free(part);

  OK(cohort_initialize(registry, "{tp: 2}", NULL));
  if (rank == 1) {
    OK(cohort_leave(registry, NULL));
  } else {
    cohort_change* change = NULL;
    cohort_change_info changed = {.struct_size = sizeof changed};
    OK(cohort_admit(registry, "{tp: 1}", NULL, &change));
    OK(cohort_change_get_info(change, &changed));
    EXPECT(changed.rebuilt && changed.place == 0 && changed.places_count == 1);
    EXPECT(changed.left_count == 1 && changed.left[0] == 1 && changed.lost_count == 0);
    cohort_change_free(change);
  }
  OK(cohort_destroy(registry, NULL));
  cohort_registry_free(registry);
  EXPECT(admits == (rank == 0));
}

int main(void) {
  const char* platform = getenv("COHORT_TEST_ON");
  on_host = platform == NULL || strcmp(platform, "host") == 0;
  bool started = false;
  int world = 0;
  OK(cohort_mpi_initialize(&started, &world));
  EXPECT(started && MPI_Comm_f2c(world) == MPI_COMM_WORLD);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);

  cohort_registry* registry = NULL;
  cohort_group* group = NULL;
  OK(cohort_registry_create(NewBootstrap(), &SIZED(cohort_options, .deadline_seconds = 60),
                            &registry));
  OK(cohort_default_group(registry, COHORT_HERE, &group));
  TestCycles(registry);
  (on_host ? TestHostCollectives : TestSymmetricMemory)(registry, group);
  TestStructsOfOtherAges(registry);
  TestMistakes(registry, group);
  TestUnusedHandles(registry);
  cohort_registry_free(registry);
  EXPECT(stores_released == (on_host ? 0 : 3));

  // A handle outlives its registry.
  cohort_group_info info = {.struct_size = sizeof info};
  OK(cohort_group_get_info(group, &info));
  EXPECT(info.stale && info.size == 2);
  cohort_group_free(group);

  TestOrderRecyclingAndChanges();
  (on_host ? TestCallbacksCanBeStopped : TestStoresInTheBox)();
  OK(cohort_mpi_finalize());
  FAILS(cohort_mpi_initialize(&started, &world), COHORT_FAILED_PRECONDITION, "finalized");
  return 0;
}
