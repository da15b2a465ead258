// Finds the builds of the kernels that this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace radixserve {

// clang-format off
namespace avx2 { extern const Kernels kernels, with_vnni; }
namespace avx512 { extern const Kernels kernels, with_vnni; }
namespace avx512_bf16 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
// clang-format on

// Each usable build with its name. The fastest comes last.
inline std::vector<std::pair<std::string, const Kernels*>> supported_kernels() {
#if defined(__aarch64__)
  return {{"neon", &neon::kernels}};
#else
  std::vector<std::pair<std::string, const Kernels*>> found;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.emplace_back("avx2", &avx2::kernels);
  // This is the CPUID bit of AVX-VNNI, which __builtin_cpu_supports lacks in older versions of Clang.
  if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) {
    found.emplace_back("avx2_vnni", &avx2::with_vnni);
  }
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.emplace_back("avx512", &avx512::kernels);
  if (!__builtin_cpu_supports("avx512vnni")) return found;
  found.emplace_back("avx512_vnni", &avx512::with_vnni);
  if (__builtin_cpu_supports("avx512bf16")) found.emplace_back("avx512_bf16", &avx512_bf16::kernels);
  return found;
#endif
}

}  // namespace radixserve
