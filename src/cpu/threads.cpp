#include "cpu/threads.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <cstdlib>
#include <ctime>
#include <future>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "core/api/error.h"
#include "core/api/internal.h"
#include "core/tensor/integer.h"

// Only LLVM's and Intel's OpenMP define it.
extern "C" [[gnu::weak]] int kmp_get_blocktime();

namespace pyconv::cpu {
namespace {

constexpr size_t kPageBytes = 4096, kHugePageBytes = 2 << 20;
constexpr double kNanosecondsWorthAThread = 4000;
constexpr int kMaxThreads = 1024;

// In nanoseconds: the most work in one range, the time between calls of `interrupt_check`, and an
// item so long that the caller must go on making them while it waits for other threads.
constexpr double kLongestRange = 2e6, kCheckInterval = 100e6, kLongItem = 5e6;

using Memory = std::unique_ptr<std::byte, decltype([](std::byte* p) { std::free(p); })>;

struct Thread {
  Memory tile;  // kept for the next run
  size_t tile_capacity = 0;
  size_t tile_size = kStackTileBytes;  // in the run that it has called
  int most_threads = kMaxThreads;      // likewise

  std::atomic<bool>* stopped = nullptr;  // of the loop that it is working on
  bool is_caller = false;                // of that loop
  double unpolled_work = 0;              // since it last read the clock, in short loops
  double next_check = 0;                 // by the clock; 0 until a run first reads that

  pyconv_internal_schedule schedule = nullptr;  // on `pool`, if it has borrowed one
  const void* pool = nullptr;

  bool has_tile(size_t size) {
    if (size <= std::max(tile_capacity, kStackTileBytes)) return true;
    tile.reset();
    tile.reset(static_cast<std::byte*>(std::aligned_alloc(kPageBytes, size)));
    tile_capacity = tile ? size : 0;
    return tile != nullptr;
  }
  // Calls body(tile), if there is memory for one.
  void with_tile(size_t size, auto body) {
    if (size <= kStackTileBytes) return with_stack_tile(body);
    if (has_tile(size)) body(tile.get());
  }

 private:
  [[gnu::noinline]] static void with_stack_tile(auto body) {
    alignas(kWorkspaceAlignment) std::byte tile[kStackTileBytes];
    body(tile);
  }
};

thread_local Thread this_thread;

// ---- The thread count, and fork ----

// Zero until set_num_threads is called. Until then OpenMP's own setting rules, which is what
// OMP_NUM_THREADS and threadpoolctl change.
std::atomic<int> chosen_thread_count;

const void* library_of(const void* function) {
  Dl_info info;
  return function && dladdr(function, &info) ? info.dli_fbase : nullptr;
}

// GNU's OpenMP hangs in a child that inherits its threads. Ending them also resets its settings.
void end_openmp_threads() {
  const int count = omp_get_max_threads(), is_dynamic = omp_get_dynamic();
  omp_pause_resource_all(omp_pause_hard);
  omp_set_num_threads(count);
  omp_set_dynamic(is_dynamic);
}

// LLVM's and Intel's have fork handlers of their own, with which that one would deadlock.
[[maybe_unused]] const bool has_fork_handler =
    library_of(reinterpret_cast<const void*>(kmp_get_blocktime)) !=
        library_of(reinterpret_cast<const void*>(omp_pause_resource_all)) &&
    pthread_atfork(end_openmp_threads, nullptr, nullptr) == 0;

// ---- Interruption ----

std::atomic<int (*)()> interrupt_check;

double coarse_clock() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

// Calls `interrupt_check` if it is due, and returns whether it said to stop.
bool is_interrupted(Thread& caller) {
  const double now = coarse_clock();
  if (caller.next_check == 0) caller.next_check = now + kCheckInterval;
  if (now < caller.next_check || !interrupt_check) return false;
  // The check may run a signal handler that calls pyconv, which must not write over this tile.
  Thread suspended = std::exchange(caller, {});
  const bool stops = interrupt_check.load()();
  caller = std::move(suspended);
  caller.next_check = coarse_clock() + kCheckInterval;
  return stops;
}

// ---- Loops ----

// Each thread starts on a share of its own, and then helps with the others. So under OpenMP it gets
// the same part of a tensor from one call to the next, and may still have that in its second-level
// cache.
class Loop {
 public:
  Loop(int64_t count, double cost, int threads, size_t tile_size, const RangeBody& body)
      : count_(count),
        shortest_(std::max(1.0, kNanosecondsWorthAThread / cost)),
        longest_(std::clamp<double>(kLongestRange / cost, 1, count)),
        threads_(threads),
        share_count_(std::min(threads, kMostShares)),
        has_long_items_(cost >= kLongItem),
        tile_size_(tile_size),
        body_(body) {
    for (int i = 0; i < share_count_; ++i) {
      shares_[i].next.store(count * i / share_count_, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / share_count_;
    }
  }

  // The caller is thread 0. One that cannot get a tile leaves the work to the others.
  void work(Thread& self, int thread) {
    self.with_tile(tile_size_, [&](std::byte* tile) { take_shares(self, thread, tile); });
  }

  // The same for one of several threads, which all round and flush to zero as the caller does.
  void join(int thread, const std::fenv_t& callers) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    work(this_thread, thread);
    std::fesetenv(&own);
  }

  bool was_stopped() const { return stopped_; }

 private:
  static constexpr int kMostShares = 64;

  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void take_shares(Thread& self, int thread, std::byte* tile) {
    self.stopped = &stopped_;
    self.is_caller = thread == 0;
    const int own = thread * share_count_ / threads_;
    for (int i = 0; i < share_count_; ++i) take_ranges(shares_[(own + i) % share_count_], tile);
    while (thread == 0 && has_long_items_ && !is_done_soon() && !should_stop()) continue;
    self.stopped = nullptr;
  }

  // Until none is left. They shrink as the share runs out, so threads finish together.
  void take_ranges(Share& share, std::byte* tile) {
    for (int64_t begin = share.next; begin < share.end && !should_stop();) {
      const int64_t part = (share.end - begin) / std::min(threads_, 2);
      const int64_t end =
          std::min(share.end, begin + std::min(std::max(shortest_, part), longest_));
      if (!share.next.compare_exchange_weak(begin, end)) continue;
      body_(begin, end, tile);
      if (has_long_items_) note_done(end - begin);
      begin = share.next;
    }
  }

  void note_done(int64_t items) {
    const std::lock_guard lock(mutex_);
    if ((done_ += items) == count_) all_done_.notify_one();
  }
  bool is_done_soon() {
    std::unique_lock lock(mutex_);
    return all_done_.wait_for(lock, std::chrono::milliseconds(20), [&] { return done_ == count_; });
  }

  const int64_t count_, shortest_, longest_;
  const int threads_, share_count_;
  const bool has_long_items_;
  const size_t tile_size_;
  const RangeBody& body_;
  std::atomic<bool> stopped_ = false;
  std::mutex mutex_;
  std::condition_variable all_done_;
  int64_t done_ = 0;
  Share shares_[kMostShares];
};

// A borrowed pool may be busy, even with callers like this one. So the caller waits only for the
// helpers that have started, and those that start after the loop has ended do nothing.
void run_on_borrowed_pool(Loop& loop, int threads, const std::fenv_t& environment) {
  struct Invitation {
    Loop* loop;
    const std::fenv_t* environment;
    std::shared_mutex in_use;
    std::atomic<int> helpers;  // that have started
  };
  using Ticket = std::shared_ptr<Invitation>;
  const auto help = [](void* data) {
    const std::unique_ptr<Ticket> ticket(static_cast<Ticket*>(data));
    Invitation& invitation = **ticket;
    const std::shared_lock lock(invitation.in_use);
    if (invitation.loop) invitation.loop->join(++invitation.helpers, *invitation.environment);
  };
  const Ticket invitation(new Invitation{&loop, &environment});
  for (int i = 1; i < threads; ++i) {
    Ticket* ticket = new (std::nothrow) Ticket(invitation);
    if (ticket && !this_thread.schedule(this_thread.pool, help, ticket)) delete ticket;
  }
  loop.work(this_thread, 0);
  const std::lock_guard lock(invitation->in_use);
  invitation->loop = nullptr;
}

[[noreturn]] void fail_as_interrupted() { fail(PYCONV_INTERNAL_INTERRUPTED, "interrupted"); }

}  // namespace

void run_in_parallel(int64_t count, double cost, const RangeBody& body) {
  if (count == 0) return;
  Thread& caller = this_thread;
  if (!caller.has_tile(caller.tile_size)) throw std::bad_alloc();
  if (count * cost < 2 * kNanosecondsWorthAThread) {
    // So short a loop reads no clock, but a run may be a great many of them.
    if ((caller.unpolled_work += 2 * kNanosecondsWorthAThread) > kLongestRange) {
      caller.unpolled_work = 0;
      if (is_interrupted(caller)) fail_as_interrupted();
    }
    return caller.with_tile(caller.tile_size, [&](std::byte* tile) { body(0, count, tile); });
  }

  const int available = pyconv_get_num_threads(),
            allowed = std::min(available, caller.most_threads);
  const int threads =
      std::min<double>({1.0 * allowed, 1.0 * count, count * cost / kNanosecondsWorthAThread});
  Loop loop(count, cost, threads, caller.tile_size, body);
  if (threads <= 1) {
    loop.work(caller, 0);
  } else {
    std::fenv_t environment;
    std::fegetenv(&environment);
    // Any of a borrowed pool's threads may help, so the cap must have a tile for each.
    if (caller.schedule && allowed == available) {
      run_on_borrowed_pool(loop, threads, environment);
    } else {
      // A team that changes size makes libgomp end and start threads, so all of them wake.
#pragma omp parallel num_threads(available)
      if (omp_get_thread_num() < threads) loop.join(omp_get_thread_num(), environment);
    }
  }
  if (loop.was_stopped()) fail_as_interrupted();
}

bool should_stop() {
  Thread& self = this_thread;
  if (!self.stopped) return false;
  if (self.is_caller && !*self.stopped && is_interrupted(self)) *self.stopped = true;
  return *self.stopped;
}

void enter(const Device& device, void*, std::byte* workspace, size_t size,
           const std::function<void(std::byte*)>& body) {
  Thread& caller = this_thread;
  caller.next_check = 0;
  caller.tile_size = device.shared_bytes, caller.most_threads = device.multiprocessors;
  if (workspace || size == 0) return body(workspace);
  // Aligned by hand: glibc hands a freed block to the next malloc of its size, but an aligned
  // allocation gets new pages every time.
  const Memory own(static_cast<std::byte*>(std::malloc(size + kPageBytes)));
  if (!own) fail(PYCONV_ERROR_MEMORY, "cannot allocate a workspace of ", size, " bytes");
  const size_t skipped = -reinterpret_cast<uintptr_t>(own.get()) % kPageBytes;
  workspace = own.get() + skipped;
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(own.get(), skipped);
  ASAN_POISON_MEMORY_REGION(workspace + size, kPageBytes - skipped);
#endif
  // Faulting a large new block in page by page costs more than using it.
  if (size >= 2 * kHugePageBytes) madvise(workspace, size, MADV_HUGEPAGE);
  body(workspace);
}

}  // namespace pyconv::cpu

pyconv_status pyconv_set_num_threads(int32_t count) {
  return pyconv::guarded("set_num_threads", [&] {
    pyconv::require(count >= 1 && count <= pyconv::cpu::kMaxThreads, "n is ", count,
                    "; it must be from 1 to ", pyconv::cpu::kMaxThreads);
    pyconv::cpu::chosen_thread_count = count;
  });
}

int32_t pyconv_get_num_threads() {
  const int chosen = pyconv::cpu::chosen_thread_count;
  return chosen ? chosen : omp_get_max_threads();
}

int32_t pyconv_internal_has_default_threads() {
  static std::atomic<int> of_a_new_thread;
  if (!of_a_new_thread) {
    pyconv::guarded(__func__, [] {
      of_a_new_thread = std::async(std::launch::async, omp_get_max_threads).get();
    });
  }
  return !pyconv::cpu::chosen_thread_count && omp_get_max_threads() == of_a_new_thread;
}

void pyconv_internal_borrow_threads(pyconv_internal_schedule schedule, const void* pool) {
  pyconv::cpu::this_thread.schedule = schedule;
  pyconv::cpu::this_thread.pool = pool;
}

void pyconv_internal_on_long_run(int (*should_stop)()) {
  pyconv::cpu::interrupt_check = should_stop;
}
