"""Each back end against float64 NumPy, and the CPU kernels' promise of equal bits."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fakes import tiny_layers, tiny_model
from references import among_other_layers, attention_in_float64

import pardec
from pardec.core import loop
from pardec.kernels import choose_kernels
from pardec.kernels.cpu.build import INSTRUCTION_SETS, supported_instruction_sets
from pardec.kernels.operands import Matrix, Past, Tokens
from pardec.models import NormConfig
from pardec.models.tiny import TINY, tiny_transformer
from pardec.runtime.settings import Settings
from pardec.text.batching import Request

GEMMA = NormConfig(offset=1.0)
CENTRED = NormConfig(center=True)


def available(name):
    if name != "xla" and name not in supported_instruction_sets():
        pytest.skip(f"this processor has no {name}")
    return choose_kernels(name)


@pytest.fixture(params=["xla", *INSTRUCTION_SETS])
def kernels(request):
    return available(request.param)


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu_kernels(request):
    return available(request.param)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 3), (100, 77), (256, 160)])
def test_linear_at_every_number_of_live_rows(kernels, dtype, inputs, outputs):
    rng = np.random.default_rng(inputs)
    x, bias, residual = normal(rng, 2, 90, inputs), normal(rng, outputs), normal(rng, 2, 90, outputs)
    weights = normal(rng, 2, outputs, inputs).astype(dtype)
    matrices = [Matrix(kernels.pack(weights[0]), bias, outputs), Matrix(kernels.pack(weights[1]), None, outputs)]
    products = np.einsum("bti,moi->mbto", x.astype(np.float64), weights.astype(np.float64)) + residual
    products[0] += bias
    linear = jax.jit(lambda live: kernels.linear(x, matrices, live, residual))
    for count in [*range(15), 25, 145, 180]:
        live = rng.permutation(180).reshape(2, 90) < count
        np.testing.assert_allclose(np.stack(linear(live)), products * live[..., None], atol=1e-4)


@pytest.mark.parametrize(("inputs", "outputs"), [(5, 3), (300, 77)])
def test_bfloat16_rounds_the_operands_and_has_the_same_bits_at_any_width(cpu_kernels, inputs, outputs):
    rounding = choose_kernels(cpu_kernels.name, dtype="bfloat16")
    rng = np.random.default_rng(inputs)
    x, weights = normal(rng, 1, 160, inputs), normal(rng, 2, outputs, inputs)
    matrices = [Matrix(rounding.pack(weight), None, outputs) for weight in weights]
    gate, up = np.einsum("bti,moi->mbto", *(each.astype(jnp.bfloat16).astype(np.float64) for each in (x, weights)))
    gated = jax.jit(lambda count: rounding.linear(x, matrices, jnp.arange(160)[None] < count, activation="silu")[0])
    np.testing.assert_allclose(gated(160), gate / (1 + np.exp(-gate)) * up, rtol=1e-4, atol=1e-3)
    for count in (*range(1, 14), 145):
        np.testing.assert_array_equal(np.array(gated(count))[:, :count], np.array(gated(160))[:, :count])


def test_an_untouched_cache_is_zeros_even_where_memory_was_used_before(cpu_kernels):
    make = jax.jit(lambda: cpu_kernels.untouched([jnp.zeros(1_100_003)] * 2))
    for _ in range(4):
        jnp.ones(1_100_003).block_until_ready()
        assert not any(np.any(zeros) for zeros in make())


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_every_16_bit_weight_is_widened_exactly(cpu_kernels, dtype):
    weight = np.arange(1 << 16, dtype=np.uint16).view(dtype)[:, None]
    matrix = Matrix(cpu_kernels.pack(weight), None, len(weight))
    (widened,) = cpu_kernels.linear(jnp.ones((1, 1, 1)), [matrix], jnp.ones((1, 1), bool))
    expected = weight[:, 0].astype(np.float32)
    kept = ~(abs(expected) < np.finfo(np.float32).tiny)  # XLA flushes what is subnormal in float32
    np.testing.assert_array_equal(np.array(widened)[0, 0, kept], expected[kept])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_lookup(kernels, dtype):
    table, ids = normal(np.random.default_rng(0), 70, 21).astype(dtype), np.array([[0, 31, 32], [69, 5, 5]])
    np.testing.assert_array_equal(kernels.lookup(kernels.pack(table), jnp.array(ids)), table[ids].astype(float))


@pytest.mark.parametrize("width", [6, 100])
def test_norms_and_activations(kernels, width):
    rng = np.random.default_rng(width)
    x, factor, (scale, bias) = 8 * normal(rng, 3, 70, width) + 2, normal(rng, 3, 70, width), normal(rng, 2, width)
    x[0, 0, :4] = [1e4, -1e4, 90, -90]
    wide = x.astype(np.float64)
    close = {"atol": 1e-5, "rtol": 1e-5}

    rms = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.1) * (1 + scale)
    np.testing.assert_allclose(kernels.normalize(x, scale, None, epsilon=0.1, offset=1, center=False), rms, **close)
    layer = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 0.1) * scale + bias
    np.testing.assert_allclose(kernels.normalize(x, scale, bias, epsilon=0.1, offset=0, center=True), layer, **close)
    silu = wide * (1 + np.tanh(wide / 2)) / 2
    np.testing.assert_allclose(kernels.activate("silu", x, factor), silu * factor, **close)
    gelu = wide * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))) / 2
    np.testing.assert_allclose(kernels.activate("gelu", x), gelu, **close)


@pytest.mark.parametrize("seed", range(12))
def test_attention(kernels, seed):
    rng = np.random.default_rng(seed)
    tokens, groups, size = rng.choice([1, 3, 8, 21]), rng.integers(1, 4), rng.choice([6, 16, 64, 88])
    heads, window = groups * rng.integers(1, 5), [None, 9][seed % 2]
    lengths = np.array([0, rng.integers(1, 50), 50], np.int32)
    mask = (rng.random((3, tokens, tokens)) < 0.5) | (np.eye(tokens, dtype=bool) & (rng.random((3, tokens, 1)) < 0.7))
    new = Tokens((lengths[:, None] + rng.integers(0, 12, (3, tokens))).astype(np.int32), mask)
    positions = np.stack([np.arange(50), rng.permutation(50), np.arange(50)]).astype(np.int32)
    past = Past(*normal(rng, 2, 3, groups, 50, size), positions, lengths)
    for row, length in enumerate(lengths):
        past.keys[row, :, length:] = past.values[row, :, length:] = 1e30 if kernels.name == "xla" else np.nan
    operands = (normal(rng, 3, tokens, heads, size), *normal(rng, 2, 3, tokens, groups, size), new, past)
    actual = jax.jit(lambda *operands: kernels.attend(*operands, scale=0.2, window=window))(
        *operands[:4], among_other_layers(past)
    )
    np.testing.assert_allclose(actual, attention_in_float64(*operands, 0.2, window), atol=1e-5)


@jax.jit
def feed(model, tokens, cache, parents, keep):
    mask = np.eye(tokens.shape[1], dtype=bool)
    for _ in range(tokens.shape[1]):
        mask = mask | jnp.asarray(mask)[parents]
    positions = cache.length[:, None] + mask.sum(1) - 1
    hidden, cache = model(tokens, positions, jnp.tile(mask, (len(tokens), 1, 1)), cache)
    return model.logits(hidden), cache.commit(jnp.tile(keep, (len(tokens), 1)))


@pytest.mark.parametrize(
    "differences",
    [
        {"hidden_size": 100, "layers": tiny_layers(mlp={"intermediate_size": 230})},
        {
            "layers": tiny_layers(
                {"norm": GEMMA, "query_key_norm": GEMMA, "output_norm": GEMMA}, {"norm": GEMMA, "output_norm": GEMMA}
            ),
            "norm": GEMMA,
            "embedding_scale": 1.7,
        },
        {
            "layers": tiny_layers({"norm": CENTRED}, {"norm": CENTRED, "gated": False, "activation": "gelu"}),
            "norm": CENTRED,
            "learned_positions": True,
            "embedding_scale": 1.7,
        },
    ],
)
def test_logits_have_the_same_bits_at_any_width_and_batch_size(cpu_kernels, differences):
    model = tiny_transformer(cpu_kernels, **differences)
    texts = np.random.default_rng(0).integers(0, TINY.vocab_size, (5, 36)).astype(np.int32)

    def in_chains(batch, width):
        cache, logits = model.empty_cache(batch, 36 * batch), []
        for tokens in np.split(texts[:batch], 36 // width, axis=1):
            some, cache = feed(model, tokens, cache, np.arange(-1, width - 1).clip(0), np.ones(width, bool))
            logits.append(some[0])
        return np.concatenate(logits)

    def among_wrong_siblings():
        cache, logits, path = model.empty_cache(1, 40), [], np.array([0, 2, 5])
        for right in np.split(texts[0], 12):
            tokens = texts[1:2, :7].copy()
            tokens[0, path] = right
            some, cache = feed(model, tokens, cache, np.array([0, 0, 0, 1, 2, 2, 5]), np.isin(range(7), path))
            logits.append(some[0, path])
        return np.concatenate(logits)

    one_by_one = in_chains(1, 1)
    for logits in (in_chains(1, 36), in_chains(5, 1), in_chains(3, 9), among_wrong_siblings()):
        np.testing.assert_array_equal(logits.view(np.uint32), one_by_one.view(np.uint32))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("strategy", [pardec.Autoregressive(), pardec.Merged((pardec.Lookup(), pardec.Recycling()))])
def test_the_compiled_loop_never_copies_the_cache(strategy, batch_size):
    run = tiny_model(context=136).begin([Request(0, [1, 2], 5)], batch_size, strategy, Settings())
    run.advance(1)
    shape = rf"f32\[(?:\d+,)?{batch_size},{TINY.kv_heads},136,8\]"  # a stack of layers, or one of them
    for program in (run.programs[loop.prefill, strategy], run.programs[loop.decode, strategy]):
        text = program.as_text()
        assert set(re.findall(rf"= {shape}\S* ([\w-]+)\(", text)) == {"parameter", "get-tuple-element"}
        assert program.memory_analysis().alias_size_in_bytes >= 4 * batch_size * TINY.kv_heads * 136 * 8 * 4


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs"), [(jnp.bfloat16, 256, 160), (np.float16, 40, 77), (np.float32, 5, 3)]
)
def test_quantized_products(kernels, bits, dtype, inputs, outputs):
    rng = np.random.default_rng(inputs)
    weight = (normal(rng, outputs, inputs) * rng.uniform(0, 3, (outputs, 1))).astype(dtype)
    weight[1] = 0
    x, bias, residual = normal(rng, 2, 6, inputs), normal(rng, outputs), normal(rng, 2, 6, outputs)
    matrix = Matrix(kernels.quantize(kernels.pack(weight), bits), bias, outputs)
    (rounded,) = kernels.linear(jnp.eye(inputs)[None], [matrix._replace(bias=None)], jnp.ones((1, inputs), bool))
    rounded, weight = np.array(rounded[0].T, np.float64), weight.astype(np.float64)
    assert (np.linalg.norm(rounded - weight, axis=1) <= {4: 0.14, 8: 0.01}[bits] * np.linalg.norm(weight, axis=1)).all()
    assert inputs < 256 or matrix.weight.codes.nbytes == weight.size * (bits + 0.5) / 8

    linear, expected = (
        jax.jit(lambda live: kernels.linear(x, [matrix], live, residual)[0]),
        x @ rounded.T + bias + residual,
    )
    whole = np.array(linear(np.ones((2, 6), bool)))
    assert (abs(whole - expected) <= 0.06 * np.linalg.norm(weight, axis=1) + 1e-5).all()  # the activations' rounding
    for count in range(7):
        live = rng.permutation(12).reshape(2, 6) < count
        np.testing.assert_array_equal(linear(live), whole * live[..., None])


def test_the_largest_integers_do_not_overflow(cpu_kernels):
    weight = np.tile(np.float32([-1] + [0.99] * 31), (32, 2))
    for bits, sign in itertools.product((4, 8), (1, -1)):
        matrix = Matrix(cpu_kernels.quantize(cpu_kernels.pack(weight), bits), None, 32)
        (product,) = cpu_kernels.linear(jnp.full((1, 1, 64), sign * 1.0), [matrix], jnp.ones((1, 1), bool))
        np.testing.assert_allclose(product, sign * weight[0].sum(), rtol=0.02)
