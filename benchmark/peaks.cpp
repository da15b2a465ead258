// peaks THREADS: prints, as JSON, the rates of arithmetic and of reading memory that the cores reach.
// It shares no code with the kernels, whose yardstick it is.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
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

// Too long to be a lucky burst.
constexpr std::chrono::duration<double> kRun(0.25);
constexpr long kTurns = 1'000'000;
// Far more than any cache holds.
constexpr size_t kMemory = size_t{1} << 30;

// The rate of all threads together, if each call of work(thread) gets through `amount`.
template <class Work>
double rate(int count, double amount, const Work& work) {
  const auto now = std::chrono::steady_clock::now;
  std::vector<double> rates(count);
  std::vector<std::thread> threads;
  for (int thread = 0; thread < count; ++thread) {
    threads.emplace_back([&, thread, start = now()] {
      int calls = 0;
      for (; now() - start < kRun; ++calls) work(thread);
      rates[thread] = calls * amount / std::chrono::duration<double>(now() - start).count();
    });
  }
  for (auto& thread : threads) thread.join();
  return std::reduce(rates.begin(), rates.end());
}

// `instruction` adds to %0 the products of %1 and %2, whose numbers have `size` bytes.
#define PRINT_PEAK(name, size, instruction, place)                                               \
  std::printf("\"" name "\": %g, ", rate(threads, 2. * kBytes / size * kSums * kTurns, [](int) { \
                Vec sums[kSums] = {}, a = Vec{} + 0.01f, b = Vec{} - 0.03f;                      \
                for (long turn = 0; turn < kTurns; ++turn) {                                     \
                  _Pragma("GCC unroll 24") for (Vec& sum : sums) {                               \
                    asm volatile(instruction : "+" place(sum) : place(a), place(b));             \
                  }                                                                              \
                }                                                                                \
              }))

// Some processors read fastest from one stream a core, and some from several.
template <int kStreams>
double read_rate(int threads, const char* memory) {
  const size_t length = kMemory / threads / kStreams / 4096 * 4096 - 4096 + 64 * 5;
  return rate(threads, length * kStreams, [=](int thread) {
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
  const double rates[] = {read_rate<1>(threads, memory), read_rate<4>(threads, memory)};
  std::printf("\"memory\": %g}\n", std::ranges::max(rates));
}
