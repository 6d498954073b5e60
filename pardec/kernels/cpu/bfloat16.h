// `linear` with x rounded to bfloat16. AVX-512 BF16 then multiplies two inputs at once, from the same panels.
// Each output is still one sum in a fixed order, so it has the same bits however many rows share the call.
#pragma once

#include "linear.h"

namespace pardec {

// To nearest even, in the upper half of each word. A NaN stays one.
PARDEC_INLINE Words round_to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  return (Words)select((Words)(x == x), (Floats)(bits + 0x7fff + (bits >> 16 & 1)), splat(__builtin_nanf(""))) & 0xffff0000;
}

struct Rounded {
  static constexpr int kPerWord = 1;
  static PARDEC_INLINE void put(float* to, Floats x) { store(to, (Floats)round_to_bfloat16(x)); }
};

#if defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 17)
#define PARDEC_HAS_PAIRS

struct Paired {
  static constexpr int kPerWord = 2;
  static PARDEC_INLINE void put(float* to, Floats x) {
    const Halves halves = __builtin_convertvector(round_to_bfloat16(x) >> 16, Halves);
    std::memcpy(to, &halves, sizeof halves);
  }
};

// As `multiply_tile`. Until the last stretch, the two vectors of a row hold four columns each in turn.
template <int kRows>
__attribute__((target("avx512bw,avx512bf16"))) void multiply_pairs_tile(const float* tile, const void* panel, int64_t runs,
                                                                        Prefetch ahead, bool is_last, float* out) {
  constexpr int kPairs = kRun / 2;
  Floats sums[kRows][2];
  PARDEC_UNROLL for (int row = 0; row < kRows; ++row) {
    PARDEC_UNROLL for (int v = 0; v < 2; ++v) sums[row][v] = load(out + row * kPanel + v * kLanes);
  }
  const uint16_t* weights = static_cast<const uint16_t*>(panel);
  for (const float* run = tile; run < tile + runs * kRows * kPairs; run += kRows * kPairs) {
    _Pragma("GCC unroll 2") for (int i = 0; i < kPairs; ++i, weights += 2 * kPanel, ahead.next += 2 * ahead.step) {
      __builtin_prefetch(ahead.next, 0, kIntoL2);
      __builtin_prefetch(ahead.next + ahead.step, 0, kIntoL2);
      const __m512i first = load<__m512i>(weights), second = load<__m512i>(weights + kPanel);
      const __m512i pairs[2] = {_mm512_unpacklo_epi16(first, second), _mm512_unpackhi_epi16(first, second)};
      PARDEC_UNROLL for (int row = 0; row < kRows; ++row) {
        const __m512i x = _mm512_set1_epi32(load<int32_t>(run + row * kPairs + i));
        PARDEC_UNROLL for (int v = 0; v < 2; ++v) sums[row][v] = _mm512_dpbf16_ps(sums[row][v], (__m512bh)x, (__m512bh)pairs[v]);
      }
    }
  }
  const __m512i order = _mm512_setr_epi32(0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23);
  PARDEC_UNROLL for (int row = 0; row < kRows; ++row) {
    PARDEC_UNROLL for (int v = 0; v < 2; ++v) {
      const __m512i columns = _mm512_add_epi32(order, _mm512_set1_epi32(8 * v));
      store(out + row * kPanel + v * kLanes, is_last ? _mm512_permutex2var_ps(sums[row][0], columns, sums[row][1]) : sums[row][v]);
    }
  }
}

template <int... kIndex>
constexpr WeightKernels paired_kernels(std::integer_sequence<int, kIndex...>) {
  return {sizeof(uint16_t), {multiply_pairs_tile<kIndex + 1>...}};
}
#endif

inline void rounded_linear(Pool& pool, const float* x, const bool* live, int64_t rows, int64_t inputs,
                           const std::vector<Product>& products) {
#if defined(PARDEC_HAS_PAIRS)
  static constexpr WeightKernels kPaired = paired_kernels(std::make_integer_sequence<int, kTileRows>());
  const auto is_bfloat16 = [](const Product& product) { return product.kernels == &kKernels<BFloat16>; };
  if (__builtin_cpu_supports("avx512bf16") && std::all_of(products.begin(), products.end(), is_bfloat16)) {
    std::vector<Product> paired = products;
    Product up;
    for (Product& product : paired) {
      product.kernels = &kPaired;
      if (product.up) up = *product.up, up.kernels = &kPaired, product.up = &up;
    }
    return linear<Paired>(pool, x, live, rows, inputs, paired);
  }
#endif
  linear<Rounded>(pool, x, live, rows, inputs, products);
}

}  // namespace pardec
