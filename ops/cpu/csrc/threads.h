// A thread pool for parallel loops that last microseconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace radixserve {

// A work-stealing pool. Each thread starts on its own contiguous share of a loop, so that it can prefetch for
// its next task, and then steals from the ends of the other shares. A loop waits for its tasks and not for
// the threads, so a thread that is descheduled between tasks delays no other.
class Threads {
 public:
  explicit Threads(int count);
  ~Threads();

  int count() const { return static_cast<int>(shares_.size()); }

  // Calls body(task) for each task in [0, tasks). The calling thread runs tasks too. Only one thread may call
  // this at a time.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    run(tasks, [](const void* self, int task) { (*static_cast<const Body*>(self))(task); }, &body);
  }

  // Notes what the calling thread will read next. The thread prefetches it while it spins between loops, when
  // memory would otherwise be idle.
  static void prefetch_when_idle(const void* first, const void* end);

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // first task in the low half, end in the high half
  };

  void run(int tasks, Call call, const void* body);
  void drain(int self);
  void work(int self);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  Call call_ = nullptr;
  const void* body_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> loop_{0};
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace radixserve
