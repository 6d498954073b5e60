// The one thread pool of all kernels. A pass is hundreds of calls of some microseconds each, so the
// workers stay awake between calls, and the caller works too and never waits for one to wake up.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace pardec {

struct Memory {
  const char *begin, *end;
};

// What a worker read after what. Passes repeat, so between two products it can fetch the next one's weights.
class Foresight {
 public:
  void note(Memory now) {
    following_[slot(last_)] = now;
    last_ = now.begin;
    ahead_ = following_[slot(last_)];
    if (ahead_.end - ahead_.begin > kMostBytes) ahead_.end = ahead_.begin + kMostBytes;
  }

  // Returns false once all is fetched. A wrong guess does no harm, since a prefetch never faults.
  bool fetch_some() {
    if (ahead_.begin >= ahead_.end) return false;
    for (int line = 0; line < 16; ++line, ahead_.begin += kCacheLine) __builtin_prefetch(ahead_.begin, 0, kIntoL2);
    return true;
  }

 private:
  static constexpr int64_t kMostBytes = 640 << 10;  // so that it is still in the core's cache when it is needed
  static constexpr int kSlotBits = 12;

  static size_t slot(const char* address) { return reinterpret_cast<uintptr_t>(address) * 0x9e3779b97f4a7c15 >> (64 - kSlotBits); }

  std::vector<Memory> following_ = std::vector<Memory>(1 << kSlotBits);
  const char* last_ = nullptr;
  Memory ahead_{};
};

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int thread = 1; thread < threads; ++thread) std::thread([this, thread] { serve(thread); }).detach();
  }

  // Calls task(i) for every i below count. Each thread takes a run of neighbours, which keeps its
  // reads sequential, and then helps with the others' runs.
  template <typename Task>
  void run(int64_t count, const Task& task) {
    run_streaming(count, [](int64_t) { return Memory{}; }, task);
  }

  // The same for tasks that stream weights, where `memory_from(i)` is what task i and its neighbours read.
  template <typename Locate, typename Task>
  void run_streaming(int64_t count, const Locate& memory_from, const Task& task) {
    if (count <= 1 || shares_.size() == 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    std::lock_guard<std::mutex> one_job_at_a_time(job_mutex_);
    task_ = &task;
    call_ = [](const void* erased, int64_t i) { (*static_cast<const Task*>(erased))(i); };
    const int64_t threads = shares_.size();
    for (int64_t thread = 0; thread < threads; ++thread) {
      shares_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
      shares_[thread].end = count * (thread + 1) / threads;
      shares_[thread].memory = memory_from(count * thread / threads);
    }
    open_job_ = ++jobs_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      std::fegetenv(&float_mode_);
      ++wakes_;
      wake_.notify_all();
    }
    work(0);
    open_job_ = kNoJob;
    for (int spins = 1; helpers_ > 0; ++spins) relax(spins);
  }

  // Calls rows(begin, end) over [0, count), in parallel only where `width` floats a row repay it.
  template <typename Rows>
  void run_rows(int64_t count, int64_t width, const Rows& rows) {
    const int64_t step = ceil_div(kFloatsPerTask, width);
    run(ceil_div(count, step), [&](int64_t i) { rows(i * step, std::min(count, (i + 1) * step)); });
  }

 private:
  static constexpr uint64_t kNoJob = 0;
  static constexpr int64_t kFloatsPerTask = 8192;
  static constexpr std::chrono::milliseconds kStayAwake{2};

  struct alignas(2 * kCacheLine) Share {
    std::atomic<int64_t> next;
    int64_t end;
    Memory memory;
  };

  // Yielding lets XLA's own threads have the core when they need it.
  static void relax(int spins) {
    if (spins % 64 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void work(size_t thread) {
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[(thread + offset) % shares_.size()];
      for (int64_t i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) call_(task_, i);
    }
  }

  void serve(int thread) {
    uint64_t done = kNoJob;
    Foresight foresight;
    while (true) {
      sleep();
      for (uint64_t job; (job = await_job(done, foresight)) != kNoJob; done = job) {
        ++helpers_;  // before looking again: the caller either waits for us or has closed the job
        if (open_job_ == job) {
          if (shares_[thread].memory.begin) foresight.note(shares_[thread].memory);
          work(thread);
        }
        --helpers_;
      }
    }
  }

  uint64_t await_job(uint64_t done, Foresight& foresight) {
    const auto deadline = std::chrono::steady_clock::now() + kStayAwake;
    for (int spins = 1;; ++spins) {
      const uint64_t job = open_job_;
      if (job != kNoJob && job != done) return job;
      if (spins % 256 == 0 && std::chrono::steady_clock::now() > deadline) return kNoJob;
      if (!foresight.fetch_some()) relax(spins);
    }
  }

  // A worker adopts its waker's floating-point mode: XLA flushes subnormals to zero, and a result
  // must not depend on the thread that computed it.
  void sleep() {
    std::unique_lock<std::mutex> lock(sleep_mutex_);
    ++sleepers_;
    const uint64_t before = wakes_;
    wake_.wait(lock, [&] { return wakes_ != before; });
    --sleepers_;
    std::fesetenv(&float_mode_);
  }

  std::vector<Share> shares_;
  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  std::fenv_t float_mode_;
  uint64_t jobs_ = 0, wakes_ = 0;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  alignas(2 * kCacheLine) std::atomic<uint64_t> open_job_{kNoJob};
  alignas(2 * kCacheLine) std::atomic<int> helpers_{0};
  std::atomic<int> sleepers_{0};
};

// A thread's own working memory, aligned and kept between calls. One buffer per `Purpose`.
template <typename Purpose>
float* scratch(int64_t floats) {
  struct alignas(kCacheLine) Line {
    float values[kCacheLine / sizeof(float)];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = ceil_div(floats * sizeof(float), kCacheLine);
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace pardec
