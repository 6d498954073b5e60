// Weights of 4 or 8 bits, for drafts: a quarter or half of the memory to read, and products in integers.
//
// A panel's inputs lie in groups of kGroup: a bfloat16 scale for each output, and then the codes, in words of four
// bytes for one output. The activations are rounded to integers too, with a scale for each group.
#pragma once

#include <cmath>

#include "linear.h"

namespace pardec {

constexpr int kGroup = 32, kScaleBytes = 2 * kPanel, kQuantizedRows = 4;

template <int kBits>
struct Codes {
  static constexpr int kZero = 1 << (kBits - 1);         // the code of 0
  static constexpr int kWords = kGroup * kBits / 32;     // of one output in a group
  static constexpr int kBytes = kScaleBytes + kWords * kPanel * 4;
  static constexpr int kLargestActivation = kBits == 4 ? 127 : 63;  // so that 16-bit sums do not overflow
};

// 256 bits on every processor: wider integer products would need more than AVX-512F.
using Ints8 = int32_t __attribute__((vector_size(32)));
using Floats8 = float __attribute__((vector_size(32)));
using Shorts16 = int16_t __attribute__((vector_size(32)));

// Unsigned codes times the four signed bytes of x, summed in pairs.
PARDEC_INLINE Shorts16 multiply_pairs(Ints8 codes, int32_t x) {
#if defined(__AVX2__)
  return (Shorts16)_mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(x));
#else
  const Shorts16 both = (Shorts16)codes, xs = (Shorts16)(x - Ints8{});
  return (both & 0xff) * (((xs & 0xff) ^ 0x80) - 0x80) + ((both >> 8) & 0xff) * (xs >> 8);
#endif
}

PARDEC_INLINE Ints8 add_pairs(Shorts16 pairs) {
#if defined(__AVX2__)
  return (Ints8)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#else
  return ((((Ints8)pairs & 0xffff) ^ 0x8000) - 0x8000) + ((Ints8)pairs >> 16);
#endif
}

PARDEC_INLINE Floats8 widen_scales(const char* from) {
#if defined(__AVX2__)
  return (Floats8)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16);
#else
  using Halves8 = uint16_t __attribute__((vector_size(16)));
  return (Floats8)(__builtin_convertvector(load<Halves8>(from), Ints8) << 16);
#endif
}

constexpr float kRoundingShift = 0x1.8p23f;  // adding it leaves a float's nearest integer in its last bits

// One group of one row of x.
struct Activations {
  int32_t words[kGroup / 4];
  float scale;
  int32_t offset;  // takes the codes' zero out of a product

  template <int kBits>
  void set(const float* x, int64_t count) {
    constexpr int kVectors = kGroup / kLanes;
    Floats values[kVectors], sizes{};
    for (int v = 0; v < kVectors; ++v) {
      values[v] = v * kLanes < count ? load_some(x + v * kLanes, count - v * kLanes) : Floats{};
      sizes = max(sizes, max(values[v], -values[v]));
    }
    float largest = 1e-30f;
    for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, sizes[lane]);
    scale = largest / Codes<kBits>::kLargestActivation;
    uint32_t rounded[kGroup];
    for (int v = 0; v < kVectors; ++v) values[v] = values[v] * (1 / scale) + kRoundingShift;
    std::memcpy(rounded, values, sizeof rounded);
    int8_t bytes[kGroup];
    int32_t sum = 0;
    for (int i = 0; i < kGroup; ++i) sum += bytes[i] = static_cast<int8_t>(rounded[i]);
    std::memcpy(words, bytes, sizeof words);
    offset = -Codes<kBits>::kZero * sum;
  }
};

// out[kRows][kPanel] = rows of x, each `groups` long, times a panel.
template <int kBits, int kRows>
void multiply_codes(const Activations* x, const char* panel, int64_t groups, float* out) {
  constexpr int kVectors = kPanel / 8;
  Floats8 sums[kRows][kVectors] = {};
  for (int64_t group = 0; group < groups; ++group, ++x, panel += Codes<kBits>::kBytes) {
    PARDEC_UNROLL for (int v = 0; v < kVectors; ++v) {
      constexpr int kLines = ceil_div(Codes<kBits>::kBytes, kVectors * kCacheLine);
      PARDEC_UNROLL for (int line = v * kLines; line < (v + 1) * kLines; ++line) {
        if (line * kCacheLine < Codes<kBits>::kBytes) __builtin_prefetch(panel + kPrefetchBytes + line * kCacheLine, 0, kIntoL2);
      }
      Shorts16 pairs[kRows] = {};
      Ints8 products[kRows] = {};
      PARDEC_UNROLL for (int word = 0; word < Codes<kBits>::kWords; ++word) {
        const Ints8 codes = load<Ints8>(panel + kScaleBytes + (word * kPanel + v * 8) * 4);
        PARDEC_UNROLL for (int row = 0; row < kRows; ++row) {
          const int32_t* words = x[row * groups].words;
          if constexpr (kBits == 4) {
            pairs[row] += multiply_pairs(codes & 0x0f0f0f0f, words[2 * word]);
            pairs[row] += multiply_pairs((codes >> 4) & 0x0f0f0f0f, words[2 * word + 1]);
          } else {
            products[row] += add_pairs(multiply_pairs(codes, words[word]));
          }
        }
      }
      const Floats8 scales = widen_scales(panel + v * 16);
      PARDEC_UNROLL for (int row = 0; row < kRows; ++row) {
        const Ints8 whole = (kBits == 4 ? add_pairs(pairs[row]) : products[row]) + x[row * groups].offset;
        sums[row][v] += __builtin_convertvector(whole, Floats8) * (scales * x[row * groups].scale);
      }
    }
  }
  std::memcpy(out, sums, sizeof sums);
}

// As `linear`. A product's `kernels` are not used.
template <int kBits>
void quantized_linear(Pool& pool, const float* x, const bool* live, int64_t rows, int64_t inputs,
                      const std::vector<Product>& products) {
  constexpr decltype(&multiply_codes<kBits, 1>) kMultiply[kQuantizedRows] = {
      multiply_codes<kBits, 1>, multiply_codes<kBits, 2>, multiply_codes<kBits, 3>, multiply_codes<kBits, 4>};
  const std::vector<int64_t> live_rows = clear_padding(live, rows, products);
  const int64_t count = live_rows.size(), groups = ceil_div(inputs, kGroup);
  auto* rounded = reinterpret_cast<Activations*>(scratch<Activations>(count * groups * sizeof(Activations) / 4));
  pool.run_rows(count, inputs, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * groups; i < end * groups; ++i) {
      const int64_t first = i % groups * kGroup;
      rounded[i].set<kBits>(x + live_rows[i / groups] * inputs + first, inputs - first);
    }
  });
  if (!count) return;
  for_each_panel(pool, products, [&](const Product& product, int64_t panel) {
    for (int64_t row = 0; row < count; row += kQuantizedRows) {
      const int some = std::min<int64_t>(kQuantizedRows, count - row);
      alignas(kCacheLine) float sums[kQuantizedRows * kPanel];
      kMultiply[some - 1](rounded + row * groups, product.panels + panel * groups * Codes<kBits>::kBytes, groups, sums);
      product.write(panel, sums, &live_rows[row], some);
    }
  });
}

// Rounds one group for kLanes outputs. Of a few steps that put the largest weight near the end of the range, it
// takes the one with the least squared error, and returns the scale that fits its codes best.
template <int kBits>
Floats round_group(const Floats (&weights)[kGroup], Words (&codes)[kGroup]) {
  constexpr float kZero = Codes<kBits>::kZero;
  const auto rounded = [&](int i, Floats inverse) {
    return -max(-max(weights[i] * inverse + kRoundingShift - kRoundingShift, splat(-kZero)), splat(1 - kZero));
  };
  Floats highest = splat(1e-20f), lowest{}, best_merit = splat(-1), best_inverse{}, scale{};
  for (const Floats weight : weights) highest = max(highest, weight), lowest = -max(-lowest, -weight);
  const Floats extreme = select((Words)(highest > -lowest), highest, lowest);
  for (const float stretch : {0.f, -0.8f, -0.4f, 0.4f, 0.8f}) {
    const Floats inverse = -(kZero + stretch) / extreme;
    Floats overlap{}, squares = splat(1e-20f);
    for (int i = 0; i < kGroup; ++i) {
      const Floats code = rounded(i, inverse);
      overlap = fma(code, weights[i], overlap), squares = fma(code, code, squares);
    }
    const Words is_better = (Words)(overlap * overlap / squares > best_merit);
    best_merit = select(is_better, overlap * overlap / squares, best_merit);
    best_inverse = select(is_better, inverse, best_inverse), scale = select(is_better, overlap / squares, scale);
    if (kBits == 8) break;  // fine enough as it is
  }
  for (int i = 0; i < kGroup; ++i) codes[i] = (Words)(rounded(i, best_inverse) + kZero + kRoundingShift) & 0xff;
  return scale;
}

// One group of a packed panel, of which `count` inputs exist.
template <typename Format, int kBits>
void quantize_group(const typename Format::Element* from, int64_t count, char* to) {
  for (int column = 0; column < kPanel; column += 2 * kLanes) {
    Floats weights[2][kGroup] = {};
    for (int i = 0; i < std::min<int64_t>(count, kGroup); ++i) {
      Floats wide[2];
      Format::widen(from + i * kPanel + column, wide);
      weights[0][i] = wide[0], weights[1][i] = wide[1];
    }
    for (int half = 0; half < 2; ++half) {
      Words codes[kGroup], words[Codes<kBits>::kWords] = {};
      const Words scales = ((Words)round_group<kBits>(weights[half], codes) + 0x8000) >> 16;
      for (int i = 0; i < kGroup; ++i) words[i * kBits / 32] |= codes[i] << (i % 4 * 8 + (kBits == 4 ? i & 4 : 0));
      for (int lane = 0; lane < kLanes; ++lane) {
        const int output = column + (Format::kSplitsEvenOdd ? 2 * lane + half : half * kLanes + lane);
        reinterpret_cast<uint16_t*>(to)[output] = scales[lane];
        for (int word = 0; word < Codes<kBits>::kWords; ++word) {
          reinterpret_cast<uint32_t*>(to + kScaleBytes)[word * kPanel + output] = words[word][lane];
        }
      }
    }
  }
}

}  // namespace pardec
