// A c10d store as Cohort's bootstrap. Unlike the adapter in Python, it never needs the GIL: a lazy
// group may be first used by a thread that holds it, and training must not compete for it.
#pragma once

#include <cohort/c_api.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <tuple>
#include <vector>

#include "channel.h"

namespace cohort::pytorch {

class Store {
 public:
  static cohort_bootstrap* Bootstrap(c10::intrusive_ptr<c10d::Store> store, int rank, int size) {
    std::unique_ptr<Store> adapter(new Store(std::move(store)));
    const cohort_store calls = {sizeof calls, adapter.get(), Set, Get, Add, Remove, Release};
    cohort_bootstrap* bootstrap = nullptr;
    Check(cohort_store_bootstrap(&calls, rank, size, nullptr, &bootstrap));
    std::ignore = adapter.release();  // The bootstrap has it now, and calls Release.
    return bootstrap;
  }

 private:
  explicit Store(c10::intrusive_ptr<c10d::Store> store) : original_(std::move(store)) {
    try {
      // A connection of its own, so that the program's waits on the store do not hold ours up.
      store_ = original_->clone();
    } catch (const std::exception&) {
      store_ = original_;
    }
    try {
      Read("cohort/probe");
    } catch (const std::exception&) {
      can_compare_ = false;  // A store written in Python may lack compare_set.
    }
  }

  // c10d's get waits for a missing key, and one that check has just seen may be gone by then. A
  // compareSet that cannot match changes nothing, and gives the value or else what was expected.
  std::optional<std::vector<uint8_t>> Read(const std::string& key) const {
    if (!can_compare_) return store_->check({key}) ? std::optional(store_->get(key)) : std::nullopt;
    constexpr std::string_view kAbsent = "cohort: no such key";
    const std::vector<uint8_t> absent(kAbsent.begin(), kAbsent.end());
    std::vector<uint8_t> value = store_->compareSet(key, absent, absent);
    return value == absent ? std::nullopt : std::optional(std::move(value));
  }

  static cohort_error* With(void* context, c10::function_ref<void(c10d::Store&)> call) {
    try {
      call(*static_cast<Store*>(context)->store_);
      return nullptr;
    } catch (const c10::Error& error) {
      return cohort_error_new(COHORT_UNAVAILABLE, error.what_without_backtrace());
    } catch (const std::exception& error) {
      return cohort_error_new(COHORT_UNAVAILABLE, error.what());
    }
  }

  static cohort_error* Set(void* context, const char* key, const void* bytes, size_t size) {
    const auto* first = static_cast<const uint8_t*>(bytes);
    return With(context, [&](c10d::Store& store) {
      store.set(key, std::vector<uint8_t>(first, first + size));
    });
  }

  static cohort_error* Get(void* context, const char* key, cohort_value* value) {
    return With(context, [&](c10d::Store&) {
      const auto bytes = static_cast<Store*>(context)->Read(key);
      if (bytes) Check(cohort_value_set(value, bytes->data(), bytes->size()));
    });
  }

  static cohort_error* Add(void* context, const char* key, int64_t amount, int64_t* sum) {
    return With(context, [&](c10d::Store& store) { *sum = store.add(key, amount); });
  }

  static cohort_error* Remove(void* context, const char* key) {
    return With(context, [&](c10d::Store& store) { store.deleteKey(key); });
  }

  static void Release(void* context) { delete static_cast<Store*>(context); }

  const c10::intrusive_ptr<c10d::Store> original_;  // It may be the server.
  c10::intrusive_ptr<c10d::Store> store_;
  bool can_compare_ = true;
};

}  // namespace cohort::pytorch
