#include "products.h"

#include "attention.h"
#include "bfloat16.h"
#include "blocks.h"
#include "gradients.h"

namespace pardec {

const WeightKernels* kernels_of(WeightType type) {
  if (type == WeightType::kBFloat16) return &kKernels<BFloat16>;
  return type == WeightType::kFloat16 ? &kKernels<Float16> : &kKernels<Float32>;
}

void multiply(Pool& pool, int form, bool rounds, const float* x, const bool* live, int64_t rows, int64_t inputs,
              const std::vector<Product>& products) {
  static constexpr std::array kForms = {
      linear<Unrounded>,         quantized_linear<4, false>, quantized_linear<8, false>, quantized_linear<4, true>,
      quantized_linear<8, true>, block_linear<Q5_0>,         block_linear<Q4_K>,         block_linear<Q6_K>};
  (rounds && !form ? rounded_linear : kForms.at(form))(pool, x, live, rows, inputs, products);
}

void quantize(Pool& pool, WeightType type, int bits, const void* from, void* to, int64_t panels, int64_t inputs) {
  const int64_t groups = ceil_div(inputs, kGroup), bytes = bits == 4 ? Codes<4>::kBytes : Codes<8>::kBytes;
  const auto convert = [&](auto format) {
    using Format = decltype(format);
    const auto round = bits == 4 ? quantize_group<Format, 4> : quantize_group<Format, 8>;
    pool.run(panels, [&](int64_t panel) {
      const auto* weights = static_cast<const typename Format::Element*>(from) + panel * inputs * kPanel;
      char* codes = static_cast<char*>(to) + panel * groups * bytes;
      for (int64_t g = 0; g < groups; ++g) round(weights + g * kGroup * kPanel, inputs - g * kGroup, codes + g * bytes);
    });
  };
  if (type == WeightType::kBFloat16) return convert(BFloat16{});
  type == WeightType::kFloat16 ? convert(Float16{}) : convert(Float32{});
}

void attend_forward(Pool& pool, const Attention& attention) { attend(pool, attention); }

void attend_backward(Pool& pool, const AttentionGradient& gradient, int64_t batch) {
  pool.run(batch * gradient.heads, [&](int64_t i) { gradient.of_head(i / gradient.heads, i % gradient.heads); });
}

}  // namespace pardec
