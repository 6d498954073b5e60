"""The Pallas kernels in interpret mode and the rule-based mask, against float64 NumPy; and the choice among them."""

import functools
import logging
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from optional import gpu_kernel
from references import among_other_layers, attention_in_float64, attention_operands

import pardec
from pardec.kernels import choose_dtype, choose_kernels
from pardec.kernels.attention import choice, tpu, xla
from pardec.kernels.attention.cases import Shape
from pardec.kernels.operands import Matrix, Rule
from pardec.kernels.target import as_if_on
from pardec.kernels.xla import Kernels
from pardec.models.tiny import TINY, tiny_transformer

CHECKING = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise", random_seed=0)
KERNELS = {
    "tpu": functools.partial(tpu.attend, interpret=CHECKING),
    "gpu": lambda *operands, **options: gpu_kernel().attend(*operands, **options, interpret=True),
}
CASES = [  # new tokens, query heads, key-value heads, head size, capacity, type, window
    (1, 3, 1, 64, 40, "float32", None),
    (16, 4, 1, 128, 2048, "bfloat16", None),
    (7, 4, 2, 256, 700, "float32", 300),
    (256, 3, 1, 64, 1100, "bfloat16", 70),
    (37, 2, 2, 96, 600, "float32", 5),
    (129, 1, 1, 80, 1, "bfloat16", None),
]


def random_case(seed):
    rng = np.random.default_rng(seed)
    groups, size = rng.integers(1, 3), rng.choice([64, 80, 96, 128, 256])
    tokens, capacity = int(2 ** rng.uniform(0, 8)), int(2 ** rng.uniform(3, 11))
    window = int(2 ** rng.uniform(0, 10)) if seed % 2 else None
    return (
        tokens,
        int(groups * rng.integers(1, 8)),
        int(groups),
        int(size),
        capacity,
        ["float32", "bfloat16"][seed // 2 % 2],
        window,
    )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(random_case(seed), marks=pytest.mark.full) for seed in range(24))], ids=str
)
def test_pallas_kernels_equal_float64(kernel, case):
    *sizes, dtype, window = case
    given, scale = attention_operands(sum(sizes), *sizes, jnp.dtype(dtype)), sizes[3] ** -0.5
    given = (given[0].astype(dtype), *given[1:])
    actual = jax.jit(functools.partial(KERNELS[kernel], scale=scale, window=window))(
        *given[:4], among_other_layers(given[4])
    )
    assert actual.dtype == np.float32
    # In bfloat16 only the weights of the values are rounded; a sum in bfloat16 would be off by far more.
    np.testing.assert_allclose(
        actual, attention_in_float64(*given, scale, window), atol=1e-2 if dtype == "bfloat16" else 2e-5
    )


@pytest.mark.parametrize(
    ("tokens", "size", "capacity"), [(1, 128, 48), (20, 128, 64), (9, 64, 640), (200, 64, 30), (3, 128, 40)]
)
def test_the_tpu_store_writes_the_kept_entries_and_nothing_else(tokens, size, capacity):
    rng = np.random.default_rng(tokens)
    cache, entries = (
        rng.normal(size=(2, 4, *shape, size)).astype(jnp.bfloat16) for shape in ((2, capacity), (tokens, 2))
    )
    keep = rng.random((4, tokens)) < np.array([[1], [0.7], [1], [0]])
    entries[:, ~keep] = np.nan
    slots = np.where(keep, np.array([[0], [capacity // 5 - 2], [capacity - 1], [3]]) + keep.cumsum(1) - 1, capacity)
    (actual,) = jax.jit(functools.partial(tpu.store, interpret=CHECKING))([cache], [entries], slots)
    for row, token in np.argwhere(slots < capacity):
        cache[:, row, :, slots[row, token]] = entries[:, row, token]
    np.testing.assert_array_equal(actual, cache)


def test_the_tpu_kernel_fetches_only_blocks_that_a_token_can_see(monkeypatch):
    grids = []
    monkeypatch.setattr(
        tpu.pl,
        "pallas_call",
        lambda _, out, grid_spec, **__: lambda *given: grids.append((grid_spec, given)) or jnp.zeros(out.shape),
    )
    shape = Shape(1, 4, 2, 1, 128, 8192, "bfloat16", window=1500)
    shape.bound(tpu.attend)(*shape.operands(5000))
    ((grid, (layer, begin, end, *_)),) = grids
    keys = grid.in_specs[5]
    assert keys.block_shape[3] == 1024
    assert [int(keys.index_map(0, 0, 0, step, layer, begin, end)[3]) for step in range(8)] == [3, 3, 3, 3, 4, 4, 4, 4]


@pytest.mark.parametrize("is_mapped", [False, True])
def test_xla_reads_at_most_twice_the_filled_cache(is_mapped):
    """Values beyond that are NaN, which would spoil the result even at a weight of 0."""
    shape = Shape(2, 3, 2, 1, 8, 1500, "float32", window=700)
    attend = shape.bound(xla.attend)

    def alone(*row):
        *fresh, past = jax.tree.map(lambda x: x[None], row)
        return attend(*fresh, past._replace(layer=0))[0]

    each_row = jax.jit(
        jax.vmap(lambda *row: alone(*row[:4], row[4]._replace(keys=row[4].keys[None], values=row[4].values[None])))
    )
    for length, read in ((0, 256), (256, 256), (257, 512), (1024, 1024), (1025, 1500)):
        *fresh, past = jax.tree.map(np.array, shape.operands(length))
        past = past._replace(
            keys=past.keys[1], values=past.values[1], length=np.array([length // 3, length]), layer=np.zeros(2)
        )
        past.values[:, :, read:] = np.nan
        actual = each_row(*fresh, past) if is_mapped else attend(*fresh, among_other_layers(past))
        np.testing.assert_allclose(actual, attention_in_float64(*fresh, past, 8**-0.5, 700), atol=2e-5)


def test_a_gpu_has_only_the_prefixes_that_pay_for_their_copy():
    with as_if_on("gpu"):
        assert xla.prefixes(2048) == [256, 512, 2048]


@pytest.mark.parametrize(("tokens", "window"), [(50, None), (601, 200)])
def test_a_rule_equals_the_mask_that_it_describes(tokens, window):
    queries, keys, values, new, past = attention_operands(0, tokens, 2, 1, 8, 9, np.float32)
    past = past._replace(keys=np.nan_to_num(past.keys, posinf=0), values=np.nan_to_num(past.values))
    rng = np.random.default_rng(0)
    rule = Rule(*(rng.integers(*span, (4, tokens)) for span in ((-1, 2), (0, 3), (0, 9), (0, 9))))
    mask = np.zeros((4, tokens, tokens), bool)
    for row, token in np.argwhere(rule.document >= 0):
        document, stream, block, fork = (label[row] for label in rule)
        last = np.where(stream == 0, fork[token] - 1, -1)
        last = np.where(stream == stream[token], np.maximum(last, block[token]), last)
        mask[row, token] = (document == document[token]) & (block <= last)
    attend = jax.jit(functools.partial(xla.attend, scale=0.3, window=window))
    expected = attention_in_float64(queries, keys, values, new._replace(mask=mask), past, 0.3, window)
    actual = attend(queries, keys, values, new._replace(mask=rule), among_other_layers(past))
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_no_array_of_a_long_pass_or_its_gradient_grows_with_the_square_of_the_length():
    model = tiny_transformer(Kernels())

    def loss(model, tokens):
        positions = jnp.arange(tokens.shape[1])[None]
        return model(tokens, positions, Rule.causal(positions, tokens >= 0), model.empty_cache(1, 0))[0].sum()

    def largest(length):
        text = jax.jit(jax.grad(loss)).lower(model, np.zeros((1, length), np.int32)).as_text()
        return max(np.prod(list(map(int, sizes.split("x")))) for sizes in re.findall(r"tensor<([\dx]+)x[a-z]", text))

    assert largest(16384) == 4 * largest(4096) <= 16384 * xla.QUERY_BLOCK * TINY.attentions[0].num_heads


@pytest.mark.parametrize("attention", [pytest.param("pallas_tpu", marks=pytest.mark.full), "pallas_gpu", "xla"])
def test_a_named_kernel_runs_through_the_whole_decoder(chat_folder, attention):
    if attention == "pallas_gpu":
        gpu_kernel()
    settings = {"max_new_tokens": 20, "batch_size": 2}
    prompts = ["one two one two one", "x"]
    expected = [row.token_ids for row in pardec.load(chat_folder).generate_many(prompts, "autoregressive", **settings)]
    model = pardec.load(chat_folder, attention=attention)
    assert [row.token_ids for row in model.generate_many(prompts, "lookup", **settings)] == expected
    programs = "".join(program.as_text() for program in model.engine._programs)
    assert "pardec_attend_" not in programs, "the CPU kernel ran instead"
    if jax.__version_info__ >= (0, 10):  # an older interpreter drops the kernel's name
        assert ("pardec_attend" in programs) == (attention != "xla")


@pytest.mark.parametrize(("dtype", "least", "share"), [("bfloat16", 1e-3, 0.03), ("float16", 1e-4, 0.004)])
def test_16_bits_halve_the_cache_and_stay_near_float32(dtype, least, share):
    tokens, positions, mask = np.arange(20)[None], np.arange(20)[None], np.tri(20, dtype=bool)[None]

    @jax.jit
    def run(model):
        hidden, cache = model(tokens, positions, mask, model.empty_cache(1, 32))
        return model.logits(hidden), cache.commit(np.ones((1, 20), bool))

    (exact, _), (rounded, cache) = (run(tiny_transformer(Kernels(dtype=name))) for name in ("float32", dtype))
    assert (cache.layer(0).keys.dtype, rounded.dtype) == (jnp.dtype(dtype), jnp.float32)
    assert least < abs(exact - rounded).max() < share * abs(exact).max()


def test_a_gradient_in_bfloat16_multiplies_in_bfloat16():
    rng = np.random.default_rng(0)
    x, weight, cotangent = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 5, 16), (24, 16), (2, 5, 24)])

    def loss(x, weight):
        matrix = Matrix(weight.astype(jnp.bfloat16), None, 24)
        return (Kernels(dtype="bfloat16").linear(x, [matrix], jnp.ones((2, 5), bool))[0] * cotangent).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    for found, wanted in zip(
        gradient(x, weight), [cotangent @ weight, np.einsum("bto,bti->oi", cotangent, x)], strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=0.01 * abs(wanted).max())
    products = [line for line in gradient.lower(x, weight).as_text().splitlines() if "dot_general" in line]
    is_widened = jax.__version_info__ < (0, 8, 1)
    assert [line.count("xbf16>") for line in products] == ([0, 0] if is_widened else [2, 2])


def device(platform, kind, **fields):
    return types.SimpleNamespace(platform=platform, device_kind=kind, **fields)


T4, L4 = device("gpu", "Tesla T4", compute_capability="7.5"), device("gpu", "NVIDIA L4", compute_capability="8.9")
AMD, V5E = device("gpu", "MI300", compute_capability="gfx942"), device("tpu", "TPU v5 lite")
LONG = Shape(1, 4, 2, 1, 64, 600, "float32")


@pytest.fixture
def said(caplog):
    choice._say.cache_clear()
    choice._fault.cache_clear()
    caplog.set_level(logging.INFO)
    return caplog


def test_auto_picks_by_device(said):
    gpu_kernel()
    picks = [(choice.choose_attention("auto", each).name, choose_dtype("auto", each)) for each in (T4, AMD, L4, V5E)]
    assert picks == [("xla", "float16"), ("xla", "float32"), ("pallas_gpu", "bfloat16"), ("pallas_tpu", "bfloat16")]
    assert (
        "xla, because pallas_gpu needs an NVIDIA GPU of compute capability 8.0 or more, which a Tesla T4" in said.text
    )
    for name, wrong in (("pallas_gpu", T4), ("pallas_tpu", L4), ("pallas_gpu", V5E)):
        with pytest.raises(pardec.UsageError, match=wrong.device_kind):
            choice.choose_attention(name, wrong)


def test_auto_picks_by_shape_and_says_so(said):
    gpu = gpu_kernel()
    auto = choice.Attention("pallas_gpu", interpreted=True, tried_first=True, optional=True)
    assert auto.for_shape(LONG._replace(capacity=512)) is auto.for_shape(LONG._replace(head_size=32)) is xla.attend
    assert str(auto) == "xla"
    assert auto.for_shape(LONG).func is gpu.attend
    assert [message.partition(" ")[2][:24] for message in said.messages] == [
        "xla, because a cache of ",
        "xla, because pallas_gpu ",
        "pallas_gpu.",
    ]


def test_a_kernel_that_does_not_compile_falls_back_within_a_trace(said):
    given = LONG.operands(100)  # on a CPU, which has no compiler for either
    auto, named = (Kernels(attention=choice.choose_attention(name, V5E)) for name in ("auto", "pallas_tpu"))
    np.testing.assert_allclose(jax.jit(LONG.bound(auto.attend))(*given), LONG.bound(xla.attend)(*given), atol=1e-5)
    assert "xla, because pallas_tpu fails for 4 new tokens and a cache of 600 (" in said.text
    with pytest.raises(pardec.UsageError, match=r"pallas_tpu fails .* Use --attention auto or xla"):
        jax.jit(LONG.bound(named.attend))(*given)


def test_a_kernel_that_computes_wrongly_is_not_trusted(said, monkeypatch):
    def forgets_the_length(*given, interpret, **options):
        return xla.attend(*given[:4], given[4]._replace(length=jnp.array([600])), **options)

    monkeypatch.setattr(gpu_kernel(), "attend", forgets_the_length)
    assert choice.choose_attention("auto", L4).for_shape(LONG) is xla.attend
    assert "pallas_gpu is off by" in said.text


def test_without_triton_auto_takes_mosaic_on_hopper_and_xla_elsewhere(said, monkeypatch):
    monkeypatch.setitem(sys.modules, "pardec.kernels.attention.gpu", None)
    assert choice.choose_attention("auto", L4).name == "xla"
    assert "mosaic_gpu needs a Hopper GPU" in said.text
    monkeypatch.setitem(sys.modules, "pardec.kernels.attention.mosaic_gpu", types.SimpleNamespace())
    assert choice.choose_attention("auto", device("gpu", "H100", compute_capability="9.0")).name == "mosaic_gpu"


def test_the_cpu_kernels_keep_their_cache_in_float32():
    kernels = choose_kernels("portable", dtype="bfloat16")
    assert kernels.describe() == {"kernels": "portable", "attention": "portable", "dtype": "bfloat16", "mesh": None}
    assert tiny_transformer(kernels).empty_cache(1, 4).layer(0).keys.dtype == jnp.float32
