// The latest calls of this process, for PyTorch's flight recorder. PyTorch does not export its own
// ring, so cohort.torch._recorder adds this one to the dumps.
#pragma once

#include <pybind11/stl.h>

#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "record.h"

namespace cohort::pytorch {

class Recorder {
 public:
  static Recorder& Get() {
    static auto* const recorder = new Recorder();
    return *recorder;
  }

  // In entries. The ring always keeps whole calls, and the latest one.
  void set_capacity(size_t capacity) { capacity_ = capacity; }
  bool enabled() const { return capacity_ > 0; }

  void Add(const std::shared_ptr<Record>& record) {
    std::vector<std::shared_ptr<Record>> dropped;  // They go after the lock, as they call CUDA.
    const std::lock_guard lock(mutex_);
    entries_ += record->steps.size();
    while (entries_ > capacity_ && !ring_.empty()) {
      dropped.push_back(std::move(ring_.front()));
      ring_.pop_front();
      entries_ -= dropped.back()->steps.size();
      first_id_ += dropped.back()->steps.size();
    }
    if (!dropped.empty() && dropped[0].use_count() == 1) record->TakeEventOf(*dropped[0]);
    ring_.push_back(record);
  }

  void Clear() {
    Ring dropped;
    const std::lock_guard lock(mutex_);
    dropped.swap(ring_);
    entries_ = first_id_ = 0;
  }

  // Before an abort, after which the events of unfinished calls fire too.
  void Settle(uintptr_t registry) {
    for (const auto& record : Copy().first) {
      if (record->place.source->registry != registry) continue;
      record->Look();
      record->Failed();
    }
  }

  // As PyTorch's, oldest first, each with its group's "ranks" and "on_gpu". Needs the GIL.
  py::list Entries(bool with_stacks) {
    std::pair<Ring, size_t> copy;
    torch::SymbolizedTracebacks stacks;
    {
      const py::gil_scoped_release without_gil;
      copy = Copy();
      std::vector<torch::CapturedTraceback*> captured;
      for (const auto& record : copy.first) {
        record->Look();
        captured.push_back(record->stack.get());
      }
      if (with_stacks) stacks = torch::symbolize(captured);
    }
    std::vector<py::dict> frames;
    frames.reserve(stacks.all_frames.size());
    for (const auto& frame : stacks.all_frames) {
      frames.emplace_back(py::arg("name") = Text(frame.funcname),
                          py::arg("filename") = Text(frame.filename),
                          py::arg("line") = frame.lineno);
    }
    py::list entries;
    const Ring& ring = copy.first;
    for (size_t i = 0; i < ring.size(); ++i) {
      for (py::dict& entry : EntriesOf(*ring[i])) {
        entry["record_id"] = copy.second + entries.size();
        if (with_stacks) {
          py::list stack;
          for (const uint64_t frame : stacks.tracebacks[i]) stack.append(frames[frame]);
          entry["frames"] = stack;
        }
        entries.append(entry);
      }
    }
    return entries;
  }

 private:
  using Ring = std::deque<std::shared_ptr<Record>>;

  // With the number of its first entry.
  std::pair<Ring, size_t> Copy() {
    const std::lock_guard lock(mutex_);
    return {ring_, first_id_};
  }

  // A thread's name may have been cut in the middle of a character.
  static py::object Text(const std::string& bytes) {
    return py::bytes(bytes).attr("decode")("utf-8", "replace");
  }

  static void PutShapes(const std::vector<Shape>& shapes, const std::string& side,
                        py::dict& entry) {
    py::list sizes, types;
    for (const Shape& shape : shapes) {
      sizes.append(std::vector<int64_t>(shape.sizes.begin(), shape.sizes.end()));
      types.append(c10::toString(shape.type));
    }
    entry[py::str(side + "_sizes")] = sizes;
    entry[py::str(side + "_dtypes")] = types;
  }

  static std::vector<py::dict> EntriesOf(const Record& record) {
    const Record::Place& place = record.place;
    const int64_t completed = record.completed_ns();
    int64_t operation = place.steps - static_cast<int64_t>(record.steps.size());
    std::vector<py::dict> entries;
    for (const Step& step : record.steps) {
      py::dict& entry = entries.emplace_back();
      entry["pg_id"] = place.source->id;
      entry["process_group"] = py::make_tuple(place.source->name, place.source->description);
      entry["ranks"] = place.source->ranks;
      entry["on_gpu"] = place.source->on_gpu;
      entry["thread_name"] = Text(record.thread_name);
      entry["thread_id"] = std::to_string(record.thread);
      entry["collective_seq_id"] = place.collectives;
      entry["p2p_seq_id"] = place.transfers;
      entry["op_id"] = ++operation;
      entry["is_p2p"] = place.is_transfer;
      entry["profiling_name"] = "nccl:" + step.title;  // The analyzer refuses unknown backends.
      PutShapes(step.inputs, "input", entry);
      PutShapes(step.outputs, "output", entry);
      entry["state"] = completed != 0 ? "completed" : "scheduled";
      entry["retired"] = record.retired();
      entry["timeout_ms"] = place.timeout_ms;
      entry["time_created_ns"] = record.created_ns;
      entry["time_discovered_started_ns"] = py::none();
      entry["time_discovered_completed_ns"] = completed != 0 ? py::cast(completed) : py::none();
    }
    return entries;
  }

  std::atomic<size_t> capacity_ = 0;
  std::mutex mutex_;
  Ring ring_;
  size_t entries_ = 0;  // Of all calls in the ring.
  size_t first_id_ = 0;
};

}  // namespace cohort::pytorch
