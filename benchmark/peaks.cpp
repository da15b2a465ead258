// peaks THREADS: prints, as JSON, the best rates of arithmetic and of reading memory that the cores reach.
// It shares no code with the kernels, whose yardstick it is.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kBytes = 64, kSums = 24;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kSums = 12;
#else
constexpr int kBytes = 16, kSums = 24;
#endif
using Vec = float __attribute__((vector_size(kBytes)));

constexpr int kTries = 12;
constexpr long kTurns = 5'000'000;
// Far more than any cache holds.
constexpr size_t kMemory = size_t{1} << 30;

// The highest rate at which all threads together get through `amount` each.
template <class Work>
double best_rate(int count, double amount, const Work& work) {
  double best = 0;
  for (int i = 0; i < kTries; ++i) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int thread = 0; thread < count; ++thread) threads.emplace_back(work, thread);
    for (auto& thread : threads) thread.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, count * amount / took.count());
  }
  return best;
}

// `instruction` adds to %0 the products of %1 and %2, whose numbers have `size` bytes.
#define PRINT_PEAK(name, size, instruction, place)                                              \
  std::printf("\"" name "\": %g, ", best_rate(threads, 2. * kBytes / size * kSums * kTurns, [](int) { \
    Vec sums[kSums] = {}, a = Vec{} + 0.01f, b = Vec{} - 0.03f;                                 \
    for (long turn = 0; turn < kTurns; ++turn) {                                                \
      _Pragma("GCC unroll 24") for (Vec& sum : sums) {                                          \
        asm volatile(instruction : "+" place(sum) : place(a), place(b));                        \
      }                                                                                         \
    }                                                                                           \
  }))

// Several streams at once keep more of memory's queues full than one does.
template <int kStreams>
double read_rate(int threads, const char* memory) {
  const size_t length = kMemory / threads / kStreams / 4096 * 4096 - 4096 + 64 * 5;
  return best_rate(threads, length * kStreams, [=](int thread) {
    const char* start = memory + thread * kStreams * length;
    for (size_t at = 0; at < length; at += 64) {
      for (int s = 0; s < kStreams; ++s) *static_cast<const volatile char*>(start + s * length + at);
    }
  });
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  std::printf("{");
#if defined(__aarch64__)
  PRINT_PEAK("float32", 4, "fmla %0.4s, %1.4s, %2.4s", "w");
#else
  PRINT_PEAK("float32", 4, "vfmadd231ps %2, %1, %0", "v");
#endif
#if defined(__AVX512BF16__)
  PRINT_PEAK("bfloat16", 2, "vdpbf16ps %2, %1, %0", "v");
#endif
#if defined(__AVX512VNNI__)
  PRINT_PEAK("int8", 1, "vpdpbusd %2, %1, %0", "v");
#elif defined(__AVXVNNI__)
  PRINT_PEAK("int8", 1, "%{vex%} vpdpbusd %2, %1, %0", "x");
#endif
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, kMemory));
  madvise(memory, kMemory, MADV_HUGEPAGE);
  std::memset(memory, 1, kMemory);
  const double rates[] = {read_rate<1>(threads, memory), read_rate<4>(threads, memory),
                          read_rate<8>(threads, memory)};
  std::printf("\"memory\": %g}\n", std::ranges::max(rates));
}
