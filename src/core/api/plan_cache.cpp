#include "core/api/plan_cache.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

namespace pyconv {
namespace {

constexpr size_t kCapacity = 1024;

using Words = std::span<const uint64_t>;

// A sum of products with unrelated odd numbers, so that no step waits for the one before.
struct Hash {
  size_t operator()(Words words) const {
    static constexpr auto kFactors = [] {
      std::array<uint64_t, PlanKey::kMaxWords> factors;
      uint64_t state = 1;
      for (uint64_t& factor : factors) {
        state = state * 0x5851f42d4c957f2d + 1;
        factor = (state ^ state >> 32) | 1;
      }
      return factors;
    }();
    uint64_t sum = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < words.size(); ++i) sum += words[i] * kFactors[i];
    return sum;
  }
};

struct Equal {
  bool operator()(Words a, Words b) const { return std::ranges::equal(a, b); }
};

struct Entry {
  std::vector<uint64_t> key;
  std::unique_ptr<pyconv_plan, decltype(&release_plan)> plan;
};

struct Cache {
  std::mutex mutex;
  std::list<Entry> entries;  // the most recently used first
  std::unordered_map<Words, std::list<Entry>::iterator, Hash, Equal> by_key;
};

// Never destroyed, as threads may outlive statics.
Cache& cache = *new Cache;

// A child must not inherit a lock held by a thread that it lacks.
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { cache.mutex.lock(); }, [] { cache.mutex.unlock(); }, [] { cache.mutex.unlock(); });

}  // namespace

PlanKey::PlanKey(pyconv_op op, const char* name, const pyconv_options& options,
                 std::span<const pyconv_tensor* const> inputs,
                 std::span<const pyconv_tensor* const> outputs) {
  const size_t length = name ? std::strlen(name) + 1 : 0;
  if (inputs.size() + outputs.size() > kMaxCallOperands || length > 8 * kNameWords) return;
  std::memcpy(words_, &options, sizeof options);
  words_[offsetof(pyconv_options, algorithm) / 8] = length;  // in place of an address
  size_ = sizeof options / 8;
  words_[size_++] = op << 16 | inputs.size() << 8 | outputs.size();
  if (name) {
    words_[size_ + (length - 1) / 8] = 0;
    std::memcpy(words_ + size_, name, length);
    size_ += (length + 7) / 8;
  }
  const bool is_valid = std::ranges::all_of(inputs, [&](auto* t) { return append(t, false); }) &&
                        std::ranges::all_of(outputs, [&](auto* t) { return append(t, true); });
  if (!is_valid) size_ = 0;
}

bool PlanKey::append(const pyconv_tensor* tensor, bool is_output) {
  uint64_t* word = words_ + size_;
  if (!tensor || (is_output && tensor->dtype.bits == 0)) {
    *word = tensor ? -2 : -1;
    ++size_;
    return true;
  }
  const int rank = tensor->ndim;
  if (rank < 0 || rank > kMaxRank || (rank && !tensor->shape)) return false;
  const bool has_values = tensor->dtype.bits != 0, has_strides = has_values && tensor->strides;
  const bool aligned = (reinterpret_cast<uintptr_t>(tensor->data) + tensor->byte_offset) % 16 == 0;
  *word++ = uint64_t{std::bit_cast<uint32_t>(tensor->dtype)} << 8 | rank << 2 | has_strides << 1 |
            aligned;
  *word++ = std::bit_cast<uint64_t>(tensor->device);
  for (int axis = 0; axis < rank; ++axis) {
    *word++ = tensor->shape[axis];
    if (has_strides) *word++ = tensor->strides[axis];
  }
  size_ = word - words_;
  return true;
}

pyconv_plan* find_plan(const PlanKey& key) {
  const std::lock_guard lock(cache.mutex);
  const auto found = cache.by_key.find(key.words());
  if (found == cache.by_key.end()) return nullptr;
  cache.entries.splice(cache.entries.begin(), cache.entries, found->second);
  ++found->second->plan->owners;
  return found->second->plan.get();
}

void cache_plan(const PlanKey& key, pyconv_plan* plan) {
  if (key.words().empty()) return;
  // It holds the new entry, and then any evicted one, so that both are made and destroyed unlocked.
  std::list<Entry> outside;
  ++plan->owners;
  outside.push_back({.plan{plan, release_plan}});
  outside.front().key.assign(key.words().begin(), key.words().end());

  const std::lock_guard lock(cache.mutex);
  // Another thread may have planned the same call meanwhile.
  if (!cache.by_key.emplace(outside.front().key, outside.begin()).second) return;
  cache.entries.splice(cache.entries.begin(), outside);
  if (cache.entries.size() <= kCapacity) return;
  cache.by_key.erase(cache.entries.back().key);
  outside.splice(outside.begin(), cache.entries, std::prev(cache.entries.end()));
}

void release_plan(pyconv_plan* plan) {
  if (plan && --plan->owners == 0) delete plan;
}

}  // namespace pyconv
