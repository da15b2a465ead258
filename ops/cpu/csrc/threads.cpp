#include "threads.h"

#include <chrono>

namespace radixserve {
namespace {

// Long enough to span the planning between two steps; after it, a worker sleeps.
constexpr auto kStayAwake = std::chrono::milliseconds(1);
// A few microseconds. A longer wait offers the core to whoever else wants it.
constexpr int kSpins = 200;

// What memory delivers in the time of a pause.
constexpr int kLineBytes = 64, kLinesASpin = 6;

thread_local struct {
  const char *next, *end;
} expected;

template <class Ready>
bool spin(const Ready& ready) {
  auto& wish = expected;
  for (int i = 0; i < kSpins; ++i) {
    if (ready()) return true;
    for (int line = 0; line < kLinesASpin && wish.next < wish.end; ++line, wish.next += kLineBytes) {
      __builtin_prefetch(wish.next);
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

// Takes the first task of a range, or the last when stealing; -1 if none is left.
int take(std::atomic<uint64_t>& range, bool steal) {
  uint64_t seen = range.load();
  while (true) {
    const uint32_t first = seen, end = seen >> 32;
    if (first == end) return -1;
    const uint64_t rest = steal ? seen - (uint64_t{1} << 32) : seen + 1;
    if (range.compare_exchange_weak(seen, rest)) return steal ? end - 1 : first;
  }
}

}  // namespace

Threads::Threads(int count) : shares_(count) {
  try {
    for (int self = 1; self < count; ++self) workers_.emplace_back([this, self] { work(self); });
  } catch (...) {
    stop();
    throw;
  }
}

void Threads::expect(const void* first, const void* end) {
  expected = {static_cast<const char*>(first), static_cast<const char*>(end)};
}

Threads::~Threads() { stop(); }

void Threads::stop() {
  stopping_ = true;
  ++loop_;
  loop_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Threads::run(int tasks, Call call, const void* body) {
  if (tasks <= 1 || count() == 1) {
    for (int task = 0; task < tasks; ++task) call(body, task);
    return;
  }
  call_ = call;
  body_ = body;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto bound = [&](uint64_t share) { return (share * tasks + count() - 1) / count(); };
  for (int i = 0; i < count(); ++i) {
    shares_[i].range.store(bound(i) | bound(i + 1) << 32, std::memory_order_release);
  }
  ++loop_;
  loop_.notify_all();
  drain(0);
  while (!spin([&] { return unfinished_ == 0; })) {
  }
}

// call_ and body_ are read only while holding a task, and a loop cannot end while one is held.
void Threads::drain(int self) {
  for (int i = 0; i < count(); ++i) {
    auto& range = shares_[(self + i) % count()].range;
    int done = 0;
    for (int task; (task = take(range, i > 0)) >= 0; ++done) call_(body_, task);
    if (done) unfinished_ -= done;
  }
}

void Threads::work(int self) {
  for (int seen = 0; !stopping_;) {
    const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
    while (!spin([&] { return loop_ != seen; })) {
      if (std::chrono::steady_clock::now() > bedtime) loop_.wait(seen);
    }
    seen = loop_;
    drain(self);
  }
}

}  // namespace radixserve
