// GGUF's Q5_0, Q4_K and Q6_K; see blocks.py. A panel holds each byte of a block for all its outputs side by side.
// A group of inputs at a time is widened to float32, and then multiplied like any such weight.
#pragma once

#include "quantized.h"

namespace pardec {

// One block for kLanes outputs.
struct Planes {
  const char* planes;

  PARDEC_INLINE Words operator[](int byte) const {
#if defined(__AVX512F__)
    return (Words)_mm512_cvtepu8_epi32(load<__m128i>(planes + byte * kPanel));
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(planes + byte * kPanel)));
#else
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    return __builtin_convertvector(load<Bytes>(planes + byte * kPanel), Words);
#endif
  }

  PARDEC_INLINE Floats half(int byte) const {
    return widen_float16(__builtin_convertvector((*this)[byte] | (*this)[byte + 1] << 8, Halves));
  }
};

PARDEC_INLINE Floats as_floats(Words numbers) {
  using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
  return __builtin_convertvector((Ints)numbers, Floats);
}

// Each kind writes one group of a block as [kGroup][kPanel].
struct Q5_0 {
  static constexpr int kGroups = 1, kBytes = 22;

  static PARDEC_INLINE void widen(Planes block, int, float* to) {
    const Floats scale = block.half(0);
    Words fifth = block[2] | block[3] << 8 | block[4] << 16 | block[5] << 24;
    for (int i = 0; i < 16; ++i, fifth >>= 1) {
      const Words pair = block[6 + i];
      store(to + i * kPanel, scale * as_floats(((pair & 15) | (fifth << 4 & 16)) - 16));
      store(to + (16 + i) * kPanel, scale * as_floats((pair >> 4 | (fifth >> 12 & 16)) - 16));
    }
  }
};

struct Q4_K {
  static constexpr int kGroups = 8, kBytes = 144;

  static PARDEC_INLINE void widen(Planes block, int group, float* to) {
    const auto six_bits = [&](int part) {
      const Words own = block[4 + 4 * part + group % 4];
      return as_floats(group < 4 ? own & 63 : (block[8 + group] >> 4 * part & 15) | own >> 6 << 4);
    };
    const Floats scale = block.half(0) * six_bits(0), lowest = -block.half(2) * six_bits(1);
    for (int i = 0; i < kGroup; ++i) {
      store(to + i * kPanel, fma(scale, as_floats(block[16 + group / 2 * 32 + i] >> group % 2 * 4 & 15), lowest));
    }
  }
};

struct Q6_K {
  static constexpr int kGroups = 8, kBytes = 210;

  static PARDEC_INLINE void widen(Planes block, int group, float* to) {
    const int low = group / 4 * 64 + group % 2 * 32, high = 128 + group / 4 * 32, quarter = group % 4;
    for (int first = 0; first < kGroup; first += 16) {
      const Floats scale = block.half(208) * as_floats((block[192 + 2 * group + first / 16] ^ 128) - 128);
      for (int i = first; i < first + 16; ++i) {
        const Words code = (block[low + i] >> quarter / 2 * 4 & 15) | (block[high + i] >> 2 * quarter & 3) << 4;
        store(to + i * kPanel, scale * as_floats(code - 32));
      }
    }
  }
};

template <typename Kind>
void block_linear(Pool& pool, const float* x, const bool* live, int64_t rows, int64_t inputs,
                  const std::vector<Product>& products) {
  constexpr int kBlockBytes = Kind::kBytes * kPanel, kShare = kBlockBytes / Kind::kGroups, kRuns = kGroup / kRun;
  const int64_t groups = inputs / kGroup;
  const auto panel_bytes = [&](const Product&) { return groups / Kind::kGroups * kBlockBytes; };
  const auto multiply = [&](const Product& product, int64_t panel, const Tile* tiles, int count) {
    const char* blocks = product.panels + panel * panel_bytes(product);
    alignas(kCacheLine) float sums[kTilesPerBlock][kTileRows * kPanel], weights[kGroup * kPanel];
    std::memset(sums, 0, count * sizeof sums[0]);
    for (int64_t group = 0; group < groups; ++group) {
      for (int column = 0; column < kPanel; column += kLanes) {
        Kind::widen({blocks + group / Kind::kGroups * kBlockBytes + column}, group % Kind::kGroups, weights + column);
      }
      const Prefetch ahead{blocks + kPrefetchBytes + group * kShare, ceil_div(kShare, kGroup)};
      for (int t = 0; t < count; ++t) {
        const float* values = tiles[t].values + group * kGroup * tiles[t].count;
        kKernels<Float32>.multiply[tiles[t].count - 1](values, weights, kRuns, ahead, false, sums[t]);
      }
    }
    for (int t = 0; t < count; ++t) product.write(panel, sums[t], tiles[t].rows, tiles[t].count);
  };
  in_tiles<Unrounded>(pool, x, live, rows, inputs, products, panel_bytes, multiply);
}

}  // namespace pardec
