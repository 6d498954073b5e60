// The widest float vector that this build targets, and the few operations the kernels need on it.
// Built with -ffp-contract=off: only `fma` fuses, so no rounding is left to the compiler's choice.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PARDEC_INLINE inline __attribute__((always_inline))
#define PARDEC_UNROLL _Pragma("GCC unroll 16")

namespace pardec {

// kAccumulators is how many registers a tile may fill with sums, leaving room for its operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 16;
#else
constexpr int kLanes = 4, kAccumulators = 8;
#endif

constexpr int kCacheLine = 64;
constexpr int kIntoL2 = 2;  // the locality hint of __builtin_prefetch

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <typename Vector = Floats>
PARDEC_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

PARDEC_INLINE void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

// The first `count` lanes only, so that a row's tail takes the same arithmetic as its body.
PARDEC_INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Floats vector{};
  std::memcpy(&vector, from, count * sizeof(float));
  return vector;
}

PARDEC_INLINE void store_some(float* to, Floats vector, int64_t count) {
  if (count >= kLanes) return store(to, vector);
  std::memcpy(to, &vector, count * sizeof(float));
}

PARDEC_INLINE Floats splat(float value) { return value - Floats{}; }

PARDEC_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

PARDEC_INLINE Floats select(Words condition, Floats yes, Floats no) {
  return (Floats)((condition & (Words)yes) | (~condition & (Words)no));
}

PARDEC_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

PARDEC_INLINE float max_lanes(Floats vector) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(vector);
#else
  float largest = vector[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = vector[lane] > largest ? vector[lane] : largest;
  return largest;
#endif
}

PARDEC_INLINE float sum_lanes(Floats vector) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += vector[lane];
  return total;
}

// Turns the even and the odd elements of a sequence into its first and second half.
PARDEC_INLINE void interleave(Floats& even, Floats& odd) {
  float both[2 * kLanes];
  for (int lane = 0; lane < kLanes; ++lane) both[2 * lane] = even[lane], both[2 * lane + 1] = odd[lane];
  even = load(both), odd = load(both + kLanes);
}

PARDEC_INLINE Floats widen_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  // Subnormals go through a subtraction of normal numbers, because XLA flushes subnormals to zero.
  Words bits = __builtin_convertvector(halves, Words), exponent = bits & 0x7c00;
  Words rebiased = ((bits & 0x7fff) << 13) + (112 << 23);
  rebiased += (Words)(exponent == 0x7c00) & (112 << 23);
  Floats subnormal = (Floats)(rebiased + (1 << 23)) - 0x1p-14f;
  Floats magnitude = select((Words)(exponent == 0), subnormal, (Floats)rebiased);
  return (Floats)((Words)magnitude | ((bits & 0x8000) << 16));
#endif
}

// e^x to about one unit in the last place: exactly 0 below -87, and capped at e^88.
PARDEC_INLINE Floats exp(Floats x) {
  constexpr float kRoundToInteger = 0x1.8p23f;
  Words vanishes = (Words)(x < -87.f);
  x = select((Words)(x > 88.f), splat(88.f), x);
  Floats rounded = fma(x, splat(1.44269504f), splat(kRoundToInteger)), twos = rounded - kRoundToInteger;
  Floats rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));  // x - twos ln 2
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = fma(series, rest, splat(term));
  }
  return select(vanishes, Floats{}, series * (Floats)(((Words)rounded + 127) << 23));
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace pardec
