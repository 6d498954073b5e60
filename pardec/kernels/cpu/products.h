// The matrix products and attention, which products.cc compiles beside the handlers and so in half the time.
#pragma once

#include "linear.h"

namespace pardec {

struct Attention;
struct AttentionGradient;

enum class WeightType { kBFloat16, kFloat16, kFloat32 };

const WeightKernels* kernels_of(WeightType type);

// `form` is a place in FORMS of packing.py, and 0 for packed weights. For those, `rounds` rounds x to bfloat16.
void multiply(Pool& pool, int form, bool rounds, const float* x, const bool* live, int64_t rows, int64_t inputs,
              const std::vector<Product>& products);

// From [panels, inputs, kPanel] to [panels, groups, bytes].
void quantize(Pool& pool, WeightType type, int bits, const void* from, void* to, int64_t panels, int64_t inputs);

void attend_forward(Pool& pool, const Attention& attention);
void attend_backward(Pool& pool, const AttentionGradient& gradient, int64_t batch);

}  // namespace pardec
