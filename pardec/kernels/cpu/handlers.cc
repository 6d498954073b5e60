// The kernels as XLA custom calls. An optional operand is absent when it is empty.
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "attention.h"
#include "experts.h"
#include "gradients.h"
#include "products.h"
#include "recurrence.h"
#include "rowwise.h"
#include "xla/ffi/api/ffi.h"

namespace pardec {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using I32 = ffi::Buffer<ffi::S32>;
using Bools = ffi::Buffer<ffi::PRED>;
using Out = ffi::Result<F32>;

Pool* pool;  // never freed: its workers live as long as the process

const float* optional(const F32& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }
int64_t width_of(const F32& buffer) { return buffer.dimensions().back(); }
int64_t rows_of(const F32& buffer) { return buffer.element_count() / width_of(buffer); }

// One layer of a stack whose layers have `rank` axes each. An array without further axes is a stack of one.
const char* layer_of(const ffi::AnyBuffer& stack, const I32& layer, size_t rank) {
  const auto sizes = stack.dimensions();
  int64_t layers = 1;
  for (size_t axis = 0; axis + rank < sizes.size(); ++axis) layers *= sizes[axis];
  const int64_t index = std::clamp<int64_t>(*layer.typed_data(), 0, layers - 1);
  return static_cast<const char*>(stack.untyped_data()) + index * (stack.size_bytes() / layers);
}

// Hands whole pages back to the system, which gives zeros for them when they are first touched.
ffi::Error Zeros(ffi::RemainingRets results) {
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer out = **results.get<ffi::AnyBuffer>(i);
    char *begin = static_cast<char*>(out.untyped_data()), *end = begin + out.size_bytes();
#if defined(__linux__)
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    char* first = begin + -reinterpret_cast<uintptr_t>(begin) % page;
    char* last = end - reinterpret_cast<uintptr_t>(end) % page;
    if (first < last && madvise(first, last - first, MADV_DONTNEED) == 0) {
      madvise(first, last - first, MADV_NOHUGEPAGE);  // or a head's first slot would bring in all the others
      std::fill(last, end, 0);
      end = first;
    }
#endif
    std::fill(begin, end, 0);
  }
  return ffi::Error::Success();
}

// Copies rows of a packed table, in its stored type. XLA's own gather would widen the whole table first.
ffi::Error Lookup(ffi::AnyBuffer table, I32 ids, ffi::Result<ffi::AnyBuffer> out) {
  const int64_t rows = table.dimensions()[0] * kPanel, inputs = table.dimensions()[1], width = out->dimensions().back();
  const auto copy = [&](auto element) {
    using Element = decltype(element);
    pool->run(ids.element_count(), [&](int64_t i) {
      const int64_t id = std::clamp<int64_t>(ids.typed_data()[i], 0, rows - 1);
      const Element* from = static_cast<const Element*>(table.untyped_data()) + id / kPanel * inputs * kPanel + id % kPanel;
      for (int64_t k = 0; k < width; ++k) static_cast<Element*>(out->untyped_data())[i * width + k] = from[k * kPanel];
    });
  };
  table.element_type() == ffi::F32 ? copy(float{}) : copy(uint16_t{});
  return ffi::Error::Success();
}

WeightType type_of(const ffi::AnyBuffer& weight) {
  const ffi::DataType type = weight.element_type();
  return type == ffi::BF16 ? WeightType::kBFloat16 : type == ffi::F16 ? WeightType::kFloat16 : WeightType::kFloat32;
}

// `operands` holds a weight, its layer, a bias and a residual for each of `forms`; see `multiply`. Two weights with one
// result are a gated unit. `kind`, `slope` and `cubic` describe its activation, or that of a single product.
ffi::Error Linear(F32 x, Bools live, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Span<const int32_t> forms, bool rounds, float slope, float cubic, int32_t kind) {
  const bool is_gated = results.size() < forms.size();
  const Activation activation{slope, cubic, kind};
  Product up;
  std::map<int, std::vector<Product>> by_form;
  for (size_t i = 0; i < forms.size(); ++i) {
    const ffi::AnyBuffer weight = *operands.get<ffi::AnyBuffer>(4 * i);
    const F32 out = **results.get<F32>(is_gated ? 0 : i);
    const ffi::DataType type = weight.element_type();
    if (forms[i] ? type != ffi::U8 : type != ffi::BF16 && type != ffi::F16 && type != ffi::F32) {
      return ffi::Error::InvalidArgument("weights must be bfloat16, float16, float32 or quantized");
    }
    Product& product = is_gated && i == 1 ? up : by_form[forms[i]].emplace_back();
    product = {kernels_of(type_of(weight)), layer_of(weight, *operands.get<I32>(4 * i + 1), 3),
               optional(*operands.get<F32>(4 * i + 2)), optional(*operands.get<F32>(4 * i + 3)), out.typed_data(),
               width_of(out), is_gated && i == 0 ? &up : nullptr, is_gated && i == 1 ? &activation : nullptr,
               !is_gated && kind != Activation::kNone ? &activation : nullptr};
  }
  for (const auto& [form, products] : by_form) {
    multiply(*pool, form, rounds, x.typed_data(), live.typed_data(), rows_of(x), width_of(x), products);
  }
  return ffi::Error::Success();
}

// Quantizes one layer of a packed weight.
ffi::Error Quantize(ffi::AnyBuffer weight, I32 layer, ffi::Result<ffi::Buffer<ffi::U8>> out, int32_t bits) {
  const int64_t panels = out->dimensions()[0], inputs = weight.dimensions().end()[-2];
  quantize(*pool, type_of(weight), bits, layer_of(weight, layer, 3), out->untyped_data(), panels, inputs);
  return ffi::Error::Success();
}

// Without new keys, `mask` is [batch, tokens] and says which tokens are live.
ffi::Error Attend(F32 queries, F32 keys, F32 values, I32 positions, Bools mask, ffi::AnyBuffer cache_keys,
                  ffi::AnyBuffer cache_values, I32 cache_positions, I32 lengths, I32 layer, I32 shared, I32 chosen,
                  F32 sinks, F32 bias, Out out, float scale, int32_t window) {
  if (cache_keys.element_type() != ffi::F32 || cache_values.element_type() != ffi::F32) {
    return ffi::Error::InvalidArgument("the cache must be float32");
  }
  const auto shape = queries.dimensions(), cache_shape = cache_keys.dimensions();
  const auto cached = [&](const ffi::AnyBuffer& stack) { return reinterpret_cast<const float*>(layer_of(stack, layer, 4)); };
  const Attention attention{
      shape[0], mask.dimensions()[1], shape[2], cache_shape[2], shape[3], cache_shape[3], queries.typed_data(),
      optional(keys), optional(values), cached(cache_keys), cached(cache_values),
      positions.typed_data(), cache_positions.typed_data(), lengths.typed_data(), mask.typed_data(), scale,
      window, out->typed_data(), shape[1], chosen.element_count() ? chosen.typed_data() : nullptr,
      optional(sinks), optional(bias), width_of(bias) / 2, shared.element_count() ? *shared.typed_data() : 0};
  attend_forward(*pool, attention);
  return ffi::Error::Success();
}

ffi::Error Transpose(ffi::AnyBuffer weight, I32 layer, ffi::Result<ffi::AnyBuffer> out) {
  (weight.element_type() == ffi::F32 ? transpose<uint32_t> : transpose<uint16_t>)(
      *pool, layer_of(weight, layer, 3), out->untyped_data(), out->dimensions()[1], weight.dimensions().end()[-2]);
  return ffi::Error::Success();
}

// The live rows in which any of the arrays is not all zeros.
ffi::Error Nonzero(Bools live, ffi::RemainingArgs arrays, ffi::Result<Bools> out) {
  std::fill_n(out->typed_data(), live.element_count(), false);
  for (size_t i = 0; i < arrays.size(); ++i) {
    const F32 array = *arrays.get<F32>(i);
    for (int64_t row = 0, width = width_of(array); row < rows_of(array); ++row) {
      out->typed_data()[row] |= live.typed_data()[row] && has_nonzero(array.typed_data() + row * width, width);
    }
  }
  return ffi::Error::Success();
}

ffi::Error Outer(F32 cotangent, F32 x, Bools live, Out out) {
  outer(*pool, cotangent.typed_data(), x.typed_data(), live.typed_data(), rows_of(x), width_of(cotangent), width_of(x),
        out->typed_data());
  return ffi::Error::Success();
}

ffi::Error AttendBackward(F32 queries, F32 keys, F32 values, Bools mask, F32 cotangent, Out for_queries, Out for_keys,
                          Out for_values, float scale) {
  const auto shape = queries.dimensions();
  const AttentionGradient gradient{shape[1], shape[2], keys.dimensions()[2], shape[3], queries.typed_data(),
                                   cotangent.typed_data(), keys.typed_data(), values.typed_data(), mask.typed_data(), scale,
                                   for_queries->typed_data(), for_keys->typed_data(), for_values->typed_data()};
  attend_backward(*pool, gradient, shape[0]);
  return ffi::Error::Success();
}

// `operands` holds the stacked caches, which the results alias, and then the new entries for each.
ffi::Error Store(I32 slots, ffi::RemainingArgs operands, ffi::RemainingRets caches) {
  const int64_t batch = slots.dimensions()[0], tokens = slots.dimensions()[1];
  for (size_t i = 0; i < caches.size(); ++i) {
    const F32 cache = **caches.get<F32>(i), entries = *operands.get<F32>(caches.size() + i);
    const int64_t heads = cache.dimensions()[2], capacity = cache.dimensions()[3], size = width_of(cache);
    pool->run(cache.dimensions()[0], [&](int64_t layer) {
      const float* from = entries.typed_data() + layer * batch * tokens * heads * size;
      float* to = cache.typed_data() + layer * batch * heads * capacity * size;
      for (int64_t token = 0; token < batch * tokens; ++token) {
        const int64_t slot = slots.typed_data()[token];
        for (int64_t head = 0; head < heads && slot >= 0 && slot < capacity; ++head) {
          std::copy_n(from + (token * heads + head) * size, size,
                      to + ((token / tokens * heads + head) * capacity + slot) * size);
        }
      }
    });
  }
  return ffi::Error::Success();
}

ffi::Error Normalize(F32 x, F32 scale, F32 bias, Out out, float epsilon, float offset, bool center) {
  const Norm norm{scale.typed_data(), optional(bias), epsilon, offset, center};
  const int64_t width = width_of(x);
  pool->run_rows(rows_of(x), width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) norm(x.typed_data() + row * width, width, out->typed_data() + row * width);
  });
  return ffi::Error::Success();
}

ffi::Error Rotate(F32 x, F32 cos, F32 sin, Out out) {
  const int64_t heads = x.dimensions()[2], size = width_of(x), half = size / 2;
  pool->run_rows(rows_of(cos), heads * size, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin * heads; head < end * heads; ++head) {
      const int64_t angles = head / heads * half;
      rotate(x.typed_data() + head * size, cos.typed_data() + angles, sin.typed_data() + angles, half,
             out->typed_data() + head * size);
    }
  });
  return ffi::Error::Success();
}

ffi::Error Activate(F32 x, F32 factor, Out out, float slope, float cubic, int32_t kind) {
  const int64_t width = width_of(x);
  const float* factors = optional(factor);
  pool->run_rows(rows_of(x), width, [&](int64_t begin, int64_t end) {
    Activation{slope, cubic, kind}(x.typed_data() + begin * width, factors ? factors + begin * width : nullptr,
                                   (end - begin) * width, out->typed_data() + begin * width);
  });
  return ffi::Error::Success();
}

ffi::Error Softmax(F32 x, Out out) {
  const int64_t width = width_of(x);
  for (int64_t row = 0; row < rows_of(x); ++row) softmax(x.typed_data() + row * width, width, out->typed_data() + row * width);
  return ffi::Error::Success();
}

// `operands` holds a weight, its layer and a bias for each of gate, up and down.
ffi::Error MixExperts(F32 x, I32 experts, F32 shares, ffi::RemainingArgs operands, Out out, ffi::Span<const int32_t> forms,
                      int32_t count, bool rounds, float slope, float cubic, float limit, float offset) {
  const auto matrices = [&](int i) {
    const ffi::AnyBuffer weight = *operands.get<ffi::AnyBuffer>(3 * i);
    const int64_t* sizes = weight.dimensions().end();
    const int64_t panels = sizes[-3] / count, bytes = panels * sizes[-2] * sizes[-1] * ffi::ByteWidth(weight.element_type());
    return ExpertMatrices{kernels_of(type_of(weight)), forms[i], layer_of(weight, *operands.get<I32>(3 * i + 1), 3),
                          optional(*operands.get<F32>(3 * i + 2)), panels * kPanel, bytes};
  };
  mix_experts(*pool, {count, rows_of(x), width_of(shares), matrices(0), matrices(1), matrices(2), rounds, {slope, cubic},
                      limit, offset, x.typed_data(), shares.typed_data(), experts.typed_data(), out->typed_data()});
  return ffi::Error::Success();
}

ffi::Error Convolve(F32 inputs, I32 sources, F32 weight, Out out) {
  const int64_t tokens = sources.dimensions()[1], taps = width_of(weight), channels = width_of(inputs);
  pool->run(rows_of(*out), [&](int64_t token) {
    convolve(inputs.typed_data() + token / tokens * inputs.dimensions()[1] * channels, sources.typed_data() + token * taps,
             weight.typed_data(), taps, channels, out->typed_data() + token * channels);
  });
  return ffi::Error::Success();
}

// One head's writes. `row` counts through all axes before the tokens.
Writes writes_of(const F32& keys, const F32& values, const F32& log_decays, int64_t row, int64_t head) {
  const int64_t tokens = keys.dimensions().end()[-3], key_heads = keys.dimensions().end()[-2], heads = width_of(log_decays);
  const int64_t key_size = width_of(keys), value_size = width_of(values), first = row * tokens * heads + head;
  return {key_size, value_size, key_heads * key_size, heads * value_size, heads,
          keys.typed_data() + first / (heads / key_heads) * key_size, values.typed_data() + first * value_size,
          log_decays.typed_data() + first};
}

ffi::Error DeltaRule(F32 queries, F32 keys, F32 wanted, F32 log_decays, F32 rates, Bools mask, ffi::AnyBuffer states,
                     I32 layer, Out read, Out written) {
  const int64_t batch = rates.dimensions()[0], tokens = rates.dimensions()[1], heads = width_of(rates);
  std::copy_n(wanted.typed_data(), wanted.element_count(), written->typed_data());
  std::fill_n(read->typed_data(), wanted.element_count(), 0.f);
  std::vector<std::vector<Path>> paths;
  for (int64_t row = 0; row < batch; ++row) paths.push_back(paths_of(mask.typed_data() + row * tokens * tokens, tokens));
  pool->run(batch * heads, [&](int64_t i) {
    const Writes w = writes_of(keys, *written, log_decays, i / heads, i % heads);
    const float* cached = reinterpret_cast<const float*>(layer_of(states, layer, 4)) + i * w.key_size * w.value_size;
    const int64_t start = w.values - written->typed_data();
    for_all_columns(w.value_size, [&](auto columns) {
      delta_rule(columns, w, written->typed_data() + start, queries.typed_data() + (w.keys - keys.typed_data()),
                 rates.typed_data() + start / w.value_size, paths[i / heads], cached, read->typed_data() + start);
    });
  });
  return ffi::Error::Success();
}

// The result aliases the states.
ffi::Error Replay(F32, F32 keys, F32 values, F32 log_decays, Bools kept, Out states) {
  const int64_t batch = kept.dimensions()[0], tokens = kept.dimensions()[1], heads = width_of(log_decays);
  pool->run(states->dimensions()[0] * batch * heads, [&](int64_t i) {
    const Writes w = writes_of(keys, values, log_decays, i / heads, i % heads);
    for_all_columns(w.value_size, [&](auto columns) {
      float* state = states->typed_data() + i * w.key_size * w.value_size + columns.first;
      for (int64_t token = 0; token < tokens; ++token) {
        if (kept.typed_data()[i / heads % batch * tokens + token]) columns.advance(w, token, state, w.value_size, state, w.value_size);
      }
    });
  });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" void pardec_start(int threads) { pool = new Pool(threads); }

extern "C" void pardec_pack(const void* matrix, void* panels, int64_t outputs, int64_t inputs, int64_t element_bytes) {
  (element_bytes == 2 ? pack<uint16_t> : pack<uint32_t>)(*pool, matrix, panels, outputs, inputs);
}

extern "C" void pardec_quantize_panels(const void* from, void* to, int64_t panels, int64_t inputs, int64_t type, int64_t bits) {
  quantize(*pool, static_cast<WeightType>(type), bits, from, to, panels, inputs);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_zeros, Zeros, ffi::Ffi::Bind().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_lookup, Lookup,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<I32>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_linear, Linear,
                              ffi::Ffi::Bind().Arg<F32>().Arg<Bools>().RemainingArgs().RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("forms").Attr<bool>("rounds")
                                  .Attr<float>("slope").Attr<float>("cubic").Attr<int32_t>("kind"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_quantize, Quantize,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<I32>().Ret<ffi::Buffer<ffi::U8>>()
                                  .Attr<int32_t>("bits"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_attend, Attend,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Arg<I32>().Arg<Bools>()
                                  .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<I32>().Arg<I32>().Arg<I32>()
                                  .Arg<I32>().Arg<I32>().Arg<F32>().Arg<F32>().Ret<F32>()
                                  .Attr<float>("scale").Attr<int32_t>("window"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_transpose, Transpose,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<I32>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_nonzero, Nonzero, ffi::Ffi::Bind().Arg<Bools>().RemainingArgs().Ret<Bools>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_outer, Outer, ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<Bools>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_attend_backward, AttendBackward,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Arg<Bools>().Arg<F32>()
                                  .Ret<F32>().Ret<F32>().Ret<F32>().Attr<float>("scale"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_store, Store, ffi::Ffi::Bind().Arg<I32>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_normalize, Normalize,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>()
                                  .Attr<float>("epsilon").Attr<float>("offset").Attr<bool>("center"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_rotate, Rotate, ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_activate, Activate,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Ret<F32>()
                                  .Attr<float>("slope").Attr<float>("cubic").Attr<int32_t>("kind"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_softmax, Softmax, ffi::Ffi::Bind().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_mix_experts, MixExperts,
                              ffi::Ffi::Bind().Arg<F32>().Arg<I32>().Arg<F32>().RemainingArgs().Ret<F32>()
                                  .Attr<ffi::Span<const int32_t>>("forms").Attr<int32_t>("count").Attr<bool>("rounds")
                                  .Attr<float>("slope").Attr<float>("cubic").Attr<float>("limit").Attr<float>("offset"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_convolve, Convolve, ffi::Ffi::Bind().Arg<F32>().Arg<I32>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_delta_rule, DeltaRule,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<Bools>()
                                  .Arg<ffi::AnyBuffer>().Arg<I32>().Ret<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pardec_replay, Replay,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<Bools>().Ret<F32>());

#pragma GCC visibility pop

}  // namespace pardec
