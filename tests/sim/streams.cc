// Streams, events, capture and graphs. Each stream is a thread that works through a queue.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "tests/sim/driver.h"
#include "tests/sim/process.h"

namespace cohort::test::model {
namespace {

using Lock = std::unique_lock<std::mutex>;

// A point in a stream.
struct Point {
  bool reached = false;
  std::condition_variable changed;
};
using Points = std::vector<std::shared_ptr<Point>>;

struct Stream;
// In a capture: how many nodes of each stream precede a point.
using Clock = std::map<const Stream*, int>;

struct Capture {
  CUgraph graph;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  const Stream* origin;
  Clock all = {};
  bool invalidated = false;
};

struct Stream {
  struct Task {
    Points after;
    Work work;
    std::shared_ptr<Point> end;
  };

  CUdevice device = -1;
  bool legacy = false;
  bool blocking = false;  // Whether it takes turns with the legacy stream.
  bool closed = false;
  std::deque<Task> queue;
  std::shared_ptr<Point> end;  // Null when idle.
  std::condition_variable fed;
  std::thread thread;
  std::shared_ptr<Capture> capture;
  Clock clock;
  std::optional<Counted> counted;
};

struct Event {
  std::shared_ptr<Point> point;
  bool captured = false;
  std::weak_ptr<Capture> capture;
  Clock clock;
  std::optional<Counted> counted;
};

struct UserObject {
  ~UserObject();

  CUhostFn destroy = nullptr;
  void* argument = nullptr;
  unsigned references = 0;  // The caller's.
  Counted counted{"user objects"};
};

// An executable is a copy. What either holds may call the driver as it dies, so the last reference
// is always dropped with the lock released.
struct Graph {
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<UserObject>> objects;
  std::optional<Counted> counted;
};

template <typename Handle, typename T>
struct Handles {
  Handle Add(std::shared_ptr<T> object) {
    return live.emplace(NewHandle<Handle>(), std::move(object)).first->first;
  }
  const std::shared_ptr<T>& At(Handle handle) const {
    const auto found = live.find(handle);
    if (found == live.end()) Misuse(std::string("use of ") + what + " that is destroyed or null");
    return found->second;
  }
  std::shared_ptr<T> Take(Handle handle) {
    std::shared_ptr<T> object = At(handle);
    live.erase(handle);
    return object;
  }

  const char* what;
  std::map<Handle, std::shared_ptr<T>> live = {};
};

struct State {
  std::mutex mutex;
  const std::chrono::microseconds delay{Setting("SIM_STREAM_DELAY_US", 100)};
  Handles<CUstream, Stream> streams{"a stream"};
  Handles<CUevent, Event> events{"an event"};
  Handles<CUgraph, Graph> graphs{"a graph"};
  Handles<CUgraphExec, Graph> executables{"a graph executable"};
  Handles<CUuserObject, UserObject> objects{"a user object"};
  std::map<CUdevice, std::shared_ptr<Stream>> legacy;
  std::shared_ptr<Stream> callbacks;
  std::set<Stream*> running;  // Also those destroyed with work left.
};

State& state() { return Immortal<State>(); }

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void Await(Lock& lock, const Points& points) {
  for (const auto& point : points) {
    if (point) point->changed.wait(lock, [&] { return point->reached; });
  }
}

void Serve(const std::shared_ptr<Stream>& stream) {
  Lock lock(state().mutex);
  while (true) {
    const bool was_idle = stream->queue.empty();
    stream->fed.wait(lock, [&] { return stream->closed || !stream->queue.empty(); });
    if (stream->queue.empty()) break;
    Stream::Task task = std::move(stream->queue.front());
    stream->queue.pop_front();
    Await(lock, task.after);
    lock.unlock();
    if (was_idle) std::this_thread::sleep_for(state().delay);
    if (task.work) std::exchange(task.work, nullptr)();
    lock.lock();
    if (stream->end == task.end) stream->end = nullptr;
    task.end->reached = true;
    task.end->changed.notify_all();
  }
  state().running.erase(stream.get());
}

std::shared_ptr<Stream> StartStream(CUdevice device) {
  auto stream = std::make_shared<Stream>();
  stream->device = device;
  stream->thread = std::thread(Serve, stream);
  state().running.insert(stream.get());
  return stream;
}

void StopStream(Lock lock, Stream& stream) {
  stream.closed = true;
  stream.counted.reset();
  stream.fed.notify_one();
  const bool idle = stream.end == nullptr;
  lock.unlock();
  idle ? stream.thread.join() : stream.thread.detach();
}

bool TakeTurns(const Stream& a, const Stream& b) {
  return a.device == b.device && ((a.legacy && b.blocking) || (a.blocking && b.legacy));
}

// What work that is fed to the stream now would wait for.
Points Pending(const Stream& stream) {
  Points points;
  for (const Stream* other : state().running) {
    if (other->end && (other == &stream || TakeTurns(stream, *other))) points.push_back(other->end);
  }
  return points;
}

void Feed(Stream& stream, Work work, std::shared_ptr<Point> after = nullptr) {
  Points points = Pending(stream);
  points.push_back(std::move(after));
  stream.end = std::make_shared<Point>();
  stream.queue.push_back({std::move(points), std::move(work), stream.end});
  stream.fed.notify_one();
}

CUresult Invalidate(Capture& capture, CUresult error) {
  capture.invalidated = true;
  return error;
}

bool IsLegacy(CUstream handle) {
  return handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

// `use` is false for a mere question, which harms no capture.
CUresult Resolve(CUstream handle, Stream*& stream, bool use = true,
                 CUdevice device = CurrentDevice()) {
  if (!IsLegacy(handle)) {
    stream = state().streams.At(handle).get();
    const bool broken = use && stream->capture && stream->capture->invalidated;
    return broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  }
  if (!state().legacy.contains(device)) return CUDA_ERROR_INVALID_CONTEXT;
  stream = state().legacy[device].get();
  for (const Stream* other : state().running) {
    if (!other->capture || !TakeTurns(*stream, *other)) continue;
    other->capture->invalidated |= use;
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  return CUDA_SUCCESS;
}

CUresult Unsafe() {
  CUresult result = CUDA_SUCCESS;
  for (const Stream* stream : state().running) {
    Capture* capture = stream->capture.get();
    if (!capture || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    const bool forbidden = capture->thread == std::this_thread::get_id()
                               ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                               : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                     thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (forbidden) result = Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return result;
}

void Record(Event& event, Stream& stream) {
  if (!stream.capture) Feed(stream, nullptr);
  event.point = stream.capture ? nullptr : stream.end;
  event.captured = stream.capture != nullptr;
  event.capture = stream.capture;
  event.clock = stream.clock;
}

CUresult Follow(Stream& stream, const Event& event) {
  if (!event.captured) {
    if (!event.point) return CUDA_SUCCESS;
    if (stream.capture) return Invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    Feed(stream, nullptr, event.point);
    return CUDA_SUCCESS;
  }
  const std::shared_ptr<Capture> capture = event.capture.lock();
  if (!capture) return CUDA_ERROR_INVALID_VALUE;
  if (stream.legacy) return Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (stream.capture && stream.capture != capture) {
    stream.capture->invalidated = true;
    return Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  stream.capture = capture;
  for (const auto& [other, nodes] : event.clock) {
    stream.clock[other] = std::max(stream.clock[other], nodes);
  }
  return CUDA_SUCCESS;
}

CUresult FollowStream(Stream& follower, Stream& leader) {
  Event event;
  Record(event, leader);
  return Follow(follower, event);
}

// Takes every stream out of the origin's capture.
std::shared_ptr<Capture> LeaveCapture(const Stream& origin) {
  std::shared_ptr<Capture> capture = origin.capture;
  for (Stream* stream : state().running) {
    if (stream->capture != capture) continue;
    stream->capture = nullptr;
    stream->clock.clear();
  }
  return capture;
}

CUresult Observe(Lock& lock, const Points& points, bool wait) {
  SIM_TRY(Unsafe());
  if (wait) Await(lock, points);
  const bool done = std::ranges::all_of(points, [](auto& p) { return !p || p->reached; });
  return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult ObserveStream(CUstream handle, bool wait) {
  Lock lock(state().mutex);
  Stream* stream = nullptr;
  SIM_TRY(Resolve(handle, stream));
  if (stream->capture) return Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return Observe(lock, stream->legacy ? Pending(*stream) : Points{stream->end}, wait);
}

CUresult ObserveEvent(CUevent handle, bool wait) {
  Lock lock(state().mutex);
  const Event& event = *state().events.At(handle);
  if (const auto capture = event.capture.lock()) capture->invalidated = true;
  return event.captured ? CUDA_ERROR_CAPTURED_EVENT : Observe(lock, {event.point}, wait);
}

CUresult CaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                     CUgraph* graph) {
  const Lock lock(state().mutex);
  Stream* stream = nullptr;
  SIM_TRY(Resolve(handle, stream, /*use=*/false));
  const Capture* capture = stream->capture.get();
  *status = !capture               ? CU_STREAM_CAPTURE_STATUS_NONE
            : capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                   : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (capture && id) *id = reinterpret_cast<uintptr_t>(capture->graph);
  if (capture && graph) *graph = capture->graph;
  return CUDA_SUCCESS;
}

// Gives the object, for the caller to drop once it has released the lock.
std::shared_ptr<UserObject> Release(CUuserObject handle, unsigned count) {
  std::shared_ptr<UserObject> object = state().objects.At(handle);
  if (count > object->references) Misuse("a user object released more often than it was retained");
  object->references -= count;
  if (object->references == 0) state().objects.Take(handle);
  return object;
}

UserObject::~UserObject() {
  const Lock lock(state().mutex);
  Feed(*state().callbacks,
       [function = destroy, data = argument] { RunHostFunction(function, data); });
}

}  // namespace

CUresult Launch(CUdevice device, const std::vector<CUstream>& streams, const Node& node) {
  const Lock lock(state().mutex);
  std::vector<Stream*> all(streams.size());
  for (size_t i = 0; i < all.size(); ++i) SIM_TRY(Resolve(streams[i], all[i], true, device));
  Stream& first = *all[0];
  for (size_t i = 1; i < all.size(); ++i) SIM_TRY(FollowStream(first, *all[i]));
  if (first.capture) {
    state().graphs.At(first.capture->graph)->nodes.push_back(node);
    first.clock[&first] = ++first.capture->all[&first];
  } else {
    Feed(first, node());
  }
  for (size_t i = 1; i < all.size(); ++i) SIM_TRY(FollowStream(*all[i], first));
  return CUDA_SUCCESS;
}

bool IsCapturing(CUstream stream) {
  const Lock lock(state().mutex);
  return !IsLegacy(stream) && state().streams.At(stream)->capture;
}

CUresult WaitForStream(CUstream handle) {
  Lock lock(state().mutex);
  Stream* stream = nullptr;
  SIM_TRY(Resolve(handle, stream));
  Await(lock, {stream->end});
  return CUDA_SUCCESS;
}

void WaitForDevice(CUdevice device) {
  Lock lock(state().mutex);
  Points points;
  for (const Stream* stream : state().running) {
    if (stream->device == device) points.push_back(stream->end);
  }
  Await(lock, points);
}

CUresult CheckUnsafeCall() {
  const Lock lock(state().mutex);
  return Unsafe();
}

void StartLegacyStream(CUdevice device) {
  const Lock lock(state().mutex);
  (state().legacy[device] = StartStream(device))->legacy = true;
}

void StopLegacyStream(CUdevice device) {
  Lock lock(state().mutex);
  const std::shared_ptr<Stream> stream = state().legacy.extract(device).mapped();
  StopStream(std::move(lock), *stream);
}

void StartCallbackThread() {
  const Lock lock(state().mutex);
  state().callbacks = StartStream(-1);
}

extern "C" {

CUresult cuCtxSynchronize() {
  SIM_ADMIT(kContext);
  {
    const Lock lock(state().mutex);
    for (const Stream* stream : state().running) {
      if (!stream->capture || stream->device != CurrentDevice()) continue;
      return Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    SIM_TRY(Unsafe());
  }
  WaitForDevice(CurrentDevice());
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int /*priority*/) {
  SIM_ADMIT(kContext);
  const Lock lock(state().mutex);
  const std::shared_ptr<Stream> stream = StartStream(CurrentDevice());
  stream->blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
  stream->counted.emplace("streams");
  *handle = state().streams.Add(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
  SIM_ADMIT(kInit);
  std::shared_ptr<Graph> abandoned;
  Lock lock(state().mutex);
  const std::shared_ptr<Stream> stream = state().streams.Take(handle);
  if (stream->capture && stream->capture->origin == stream.get()) {
    abandoned = state().graphs.Take(LeaveCapture(*stream)->graph);
  }
  stream->capture = nullptr;
  StopStream(std::move(lock), *stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  SIM_ADMIT(kInit);
  return ObserveStream(stream, /*wait=*/false);
}

CUresult cuStreamSynchronize(CUstream stream) {
  SIM_ADMIT(kInit);
  return ObserveStream(stream, /*wait=*/true);
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned /*flags*/) {
  SIM_ADMIT(kInit);
  const Lock lock(state().mutex);
  Stream* stream = nullptr;
  SIM_TRY(Resolve(handle, stream));
  return Follow(*stream, *state().events.At(event));
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  SIM_ADMIT(kInit);
  return Launch(CurrentDevice(), {stream},
                [=]() -> Work { return [=] { RunHostFunction(function, argument); }; });
}

CUresult cuEventCreate(CUevent* handle, unsigned /*flags*/) {
  SIM_ADMIT(kContext);
  const auto event = std::make_shared<Event>();
  event->counted.emplace("events");
  const Lock lock(state().mutex);
  *handle = state().events.Add(event);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  SIM_ADMIT(kInit);
  const Lock lock(state().mutex);
  state().events.Take(event);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  SIM_ADMIT(kInit);
  const Lock lock(state().mutex);
  Stream* stream = nullptr;
  SIM_TRY(Resolve(handle, stream));
  Record(*state().events.At(event), *stream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  SIM_ADMIT(kInit);
  return ObserveEvent(event, /*wait=*/false);
}

CUresult cuEventSynchronize(CUevent event) {
  SIM_ADMIT(kInit);
  return ObserveEvent(event, /*wait=*/true);
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  SIM_ADMIT(kInit);
  if (IsLegacy(handle)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const Lock lock(state().mutex);
  Stream& stream = *state().streams.At(handle);
  if (stream.capture) return CUDA_ERROR_ILLEGAL_STATE;
  const auto graph = std::make_shared<Graph>();
  graph->counted.emplace("graphs");
  stream.capture = std::make_shared<Capture>(
      Capture{state().graphs.Add(graph), mode, std::this_thread::get_id(), &stream});
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  SIM_ADMIT(kInit);
  *graph = nullptr;
  if (IsLegacy(handle)) return CUDA_ERROR_ILLEGAL_STATE;
  std::shared_ptr<Graph> abandoned;
  const Lock lock(state().mutex);
  const Stream& stream = *state().streams.At(handle);
  if (!stream.capture) return CUDA_ERROR_ILLEGAL_STATE;
  if (stream.capture->origin != &stream) {
    return Invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  }
  const bool joined = stream.clock == stream.capture->all;
  const std::shared_ptr<Capture> capture = LeaveCapture(stream);
  const bool wrong_thread = capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
                            capture->thread != std::this_thread::get_id();
  if (joined && !wrong_thread && !capture->invalidated) {
    *graph = capture->graph;
    return CUDA_SUCCESS;
  }
  abandoned = state().graphs.Take(capture->graph);
  if (wrong_thread) return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  return capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                              : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  SIM_ADMIT(kInit);
  return CaptureInfo(stream, status, nullptr, nullptr);
}

// As in a driver for CUDA 12.2, there is no later version of it.
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** /*dependencies*/,
                                   size_t* dependency_count) {
  SIM_ADMIT(kInit);
  if (dependency_count) *dependency_count = 0;
  return CaptureInfo(stream, status, id, graph);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  SIM_ADMIT(kInit);
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph,
                                     unsigned long long /*flags*/) {
  SIM_ADMIT(kContext);
  const Lock lock(state().mutex);
  const auto executable = std::make_shared<Graph>();
  executable->nodes = state().graphs.At(graph)->nodes;
  executable->objects = state().graphs.At(graph)->objects;
  executable->counted.emplace("graph executables");
  *handle = state().executables.Add(executable);
  return CUDA_SUCCESS;
}

// Branches run one after another, in the order of capture.
CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
  SIM_ADMIT(kInit);
  const Lock lock(state().mutex);
  Stream* stream = nullptr;
  SIM_TRY(Resolve(stream_handle, stream));
  if (stream->capture) return Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  const std::shared_ptr<Graph>& executable = state().executables.At(handle);
  for (const Node& node : executable->nodes) Feed(*stream, node());
  Feed(*stream, [in_use = executable] {});
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  SIM_ADMIT(kInit);
  std::shared_ptr<Graph> executable;
  const Lock lock(state().mutex);
  executable = state().executables.Take(handle);
  executable->counted.reset();
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
  SIM_ADMIT(kInit);
  std::shared_ptr<Graph> graph;
  const Lock lock(state().mutex);
  for (const Stream* stream : state().running) {
    if (stream->capture && stream->capture->graph == handle) return CUDA_ERROR_ILLEGAL_STATE;
  }
  graph = state().graphs.Take(handle);
  return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject* handle, void* argument, CUhostFn destroy,
                            unsigned references, unsigned flags) {
  SIM_ADMIT(kInit);
  if (references == 0 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    return CUDA_ERROR_INVALID_VALUE;
  const auto object = std::make_shared<UserObject>();
  object->destroy = destroy;
  object->argument = argument;
  object->references = references;
  const Lock lock(state().mutex);
  *handle = state().objects.Add(object);
  return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
  SIM_ADMIT(kInit);
  std::shared_ptr<UserObject> object;
  const Lock lock(state().mutex);
  object = Release(handle, count);
  return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject handle, unsigned count,
                                 unsigned flags) {
  SIM_ADMIT(kInit);
  const Lock lock(state().mutex);
  const unsigned moved = flags & CU_GRAPH_USER_OBJECT_MOVE ? count : 0;
  state().graphs.At(graph)->objects.push_back(Release(handle, moved));
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace cohort::test::model
