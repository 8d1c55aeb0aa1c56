// A thread that exists only while someone waits to hear how a collective ended.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

namespace cohort::pytorch {

class Poller {
 public:
  static Poller& Get() {
    static auto* const poller = new Poller();
    return *poller;
  }

  // Calls `done` until it gives true.
  void Add(std::function<bool()> done) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    added_.push_back(std::move(done));
    if (running_) return;
    if (thread_.joinable()) thread_.join();
    thread_ = std::thread([this] { Run(); });
    running_ = true;
  }

  // For good, before the interpreter ends. Call it without the GIL.
  void Stop() {
    {
      const std::lock_guard lock(mutex_);
      stopped_ = true;
    }
    if (thread_.joinable()) thread_.join();
  }

 private:
  void Run() {
    std::list<std::function<bool()>> waiting;
    while (true) {
      {
        const std::lock_guard lock(mutex_);
        waiting.splice(waiting.end(), added_);
        running_ = !waiting.empty() && !stopped_;
        if (!running_) return;
      }
      waiting.remove_if([](const auto& done) { return done(); });
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  std::mutex mutex_;
  std::list<std::function<bool()>> added_;
  std::thread thread_;
  bool running_ = false;
  bool stopped_ = false;
};

}  // namespace cohort::pytorch
