// Lets the AVX-512 builds run on AVX2: the compiler splits their vectors, and these stand in for
// their few intrinsics, as Intel's intrinsics guide defines them.
#pragma once

#include <immintrin.h>

#include <cstring>

namespace emulated {

template <class Operation>
__m512 by_halves(__m512 a, __m512 b, __m512 c, Operation operation) {
  __m256 x[2], y[2], z[2];
  std::memcpy(x, &a, 64), std::memcpy(y, &b, 64), std::memcpy(z, &c, 64);
  for (int i = 0; i < 2; ++i) x[i] = operation(x[i], y[i], z[i]);
  std::memcpy(&a, x, 64);
  return a;
}

__attribute__((noinline)) inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return by_halves(a, b, c, [](__m256 x, __m256 y, __m256 z) { return _mm256_fmadd_ps(x, y, z); });
}

__attribute__((noinline)) inline __m512 max(__m512 a, __m512 b) {
  return by_halves(a, b, b, [](__m256 x, __m256 y, __m256) { return _mm256_max_ps(x, y); });
}

inline __m512i insert(__m512i into, __m128i part, int place) {
  std::memcpy(reinterpret_cast<char*>(&into) + 16 * place, &part, 16);
  return into;
}

// The odd element of each pair is added first.
__attribute__((noinline)) inline __m512 dpbf16(__m512 sum, __m512bh a, __m512bh b) {
  const __v16su x = (__v16su)a, y = (__v16su)b;
  sum = fmadd((__m512)(x & 0xffff0000), (__m512)(y & 0xffff0000), sum);
  return fmadd((__m512)(x << 16), (__m512)(y << 16), sum);
}

// These work within each 16 bytes, so two halves make the whole.
#define BY_HALVES(name)                                                                         \
  __attribute__((noinline)) inline __m512i name(__m512i a, __m512i b) {                         \
    return (__m512i)by_halves((__m512)a, (__m512)b, (__m512)b, [](__m256 x, __m256 y, __m256) { \
      return (__m256)_mm256_##name((__m256i)x, (__m256i)y);                                     \
    });                                                                                         \
  }
BY_HALVES(shuffle_epi8)
BY_HALVES(unpacklo_epi8)
BY_HALVES(unpackhi_epi8)
BY_HALVES(subs_epu16)
BY_HALVES(madd_epi16)

}  // namespace emulated

#undef _mm512_inserti32x4
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_max_ps emulated::max
#define _mm512_castsi128_si512(part) emulated::insert(__m512i{}, part, 0)
#define _mm512_inserti32x4 emulated::insert
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_unpacklo_epi8 emulated::unpacklo_epi8
#define _mm512_unpackhi_epi8 emulated::unpackhi_epi8
#define _mm512_subs_epu16 emulated::subs_epu16
#define _mm512_madd_epi16 emulated::madd_epi16
#define __builtin_cpu_supports(feature) true
