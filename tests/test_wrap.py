"""A user's own model, in both forms, against a plain loop over its own forward pass."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from fakes import tiny_model

import pardec

EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPTS = [[5, 9, 2], [7], [*range(30), 4, 5, 6]]
NEW = 24
SIZES = {"vocab_size": 32, "context": 128}
COUNTING = 8 * jnp.roll(jnp.eye(32), 1, axis=1)


@functools.cache
def example(name):
    if name == "nnx" and jax.__version_info__ >= (0, 12, 2):
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax 0.12.12 reads internals that this JAX lacks
    return runpy.run_path(str(EXAMPLES / f"{name}_model.py"))


@functools.cache
def wrapped(name):
    """The example's model, with itself as its draft model."""
    own = example(name)
    if name == "linen":
        return pardec.wrap(own["gpt"].apply, own["params"], draft=own["model"], **SIZES)
    return pardec.wrap(own["apply"], own["params"], draft=own["model"], cached=True, **SIZES)


@functools.cache
def plain_greedy(name):
    own = example(name)
    positions = jnp.arange(64)[None]

    @jax.jit
    def logits(tokens):
        if name == "linen":
            return own["gpt"].apply(own["params"], tokens, positions, jnp.tri(64, dtype=bool)[None])
        return own["apply"](
            own["params"], tokens, positions, functools.partial(jax.nn.dot_product_attention, is_causal=True)
        )

    outputs = []
    for prompt in PROMPTS:
        text = list(prompt)
        for _ in range(NEW):
            text.append(int(logits(np.array([text + [0] * (64 - len(text))]))[0, len(text) - 1].argmax()))
        outputs.append(text[len(prompt) :])
    return outputs


def decode(name, strategy):
    results = list(wrapped(name).generate_many(PROMPTS, strategy, batch_size=3, max_new_tokens=NEW))
    assert [result.token_ids for result in results] == plain_greedy(name)
    return results


@pytest.mark.parametrize("name", ["linen", "nnx"])
@pytest.mark.parametrize(
    "strategy", ["jacobi+lookahead+lookup+recycling:nodes=24", "self_speculative:bits=8,min_score=0"]
)
def test_trees_give_the_models_own_tokens_in_fewer_passes(name, strategy):
    assert sum(result.passes for result in decode(name, strategy)) < 0.8 * 3 * NEW


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("linen", "speculative:branches=1,depth=3,nodes=4,min_score=0"), ("nnx", "draft_chain:depth=3")],
)
def test_a_wrapped_draft_that_equals_the_target_is_always_right(name, strategy):
    assert [result.passes for result in decode(name, strategy)] == [NEW // 4] * 3


def test_auto_measures_a_wrapped_model_and_its_draft(tmp_path, monkeypatch):
    monkeypatch.setenv("PARDEC_CACHE", str(tmp_path))
    model = pardec.wrap(by_table, COUNTING, draft=pardec.wrap(by_table, COUNTING, **SIZES), **SIZES)
    result = model.generate([0], pardec.Auto(min_speed_up=0, draft_share=0), max_new_tokens=20)
    assert result.token_ids == list(range(1, 21))
    subjects = [subject for *_, subject in model.engine.measured]
    assert pardec.DraftModel() in subjects
    assert any(isinstance(each, pardec.Strategy) and "the draft model" in each.describe_plan() for each in subjects)
    assert not list(tmp_path.glob("costs/*")), "the user's code may change, so its costs are not kept"


def by_table(table, tokens, positions, mask):
    return table[tokens]


def test_the_checker_the_trace_and_the_bench_take_it(tmp_path):
    model = wrapped("linen")
    report = pardec.check_strategy("lookup", model, only=["greedy_tokens", "rows_independent"])
    assert [result.status for result in report.results] == ["ok", "ok"], report
    traced = pardec.trace(model, PROMPTS[0], "lookup", max_new_tokens=NEW)
    assert traced.result.token_ids == plain_greedy("linen")[0] and len(traced.result.calls) == traced.result.passes
    table = pardec.benchmark(model, ["lookup"], PROMPTS[:2], max_new_tokens=8, out=tmp_path)
    assert "lookup" in str(table) and "wrapped model" in (tmp_path / "run.json").read_text()
    labels = [line for line in (tmp_path / "results.tex").read_text().splitlines() if line.startswith("\\label")]
    assert "\\label{tab:speed}" in labels and len(set(labels)) == len(labels)


def test_grouped_heads_and_a_window_in_the_cached_form():
    def apply(table, tokens, positions, attend):
        x = table[tokens] + jnp.sin(positions[..., None] * jnp.arange(32))
        heads = x.reshape(*tokens.shape, 4, 8)
        return x + 3 * attend(heads, heads[:, :, :2], heads[:, :, 2:], scale=0.2, window=5).reshape(x.shape)

    def reference(queries, keys, values, scale, window):
        return jax.nn.dot_product_attention(
            queries, keys, values, scale=scale, is_causal=True, local_window_size=(window - 1, 0)
        )

    table = jax.random.normal(jax.random.key(0), (32, 32))
    result = pardec.wrap(apply, table, cached=True, **SIZES).generate(
        PROMPTS[2], "jacobi", max_new_tokens=NEW, logprobs=True
    )
    text = jnp.array([PROMPTS[2] + result.token_ids])
    logprobs = jax.nn.log_softmax(apply(table, text, jnp.arange(text.shape[1])[None], reference))[0, -NEW - 1 : -1]
    assert logprobs.argmax(1).tolist() == result.token_ids
    np.testing.assert_allclose(result.logprobs, logprobs.max(1), atol=1e-4)


def test_a_tokenizer_and_end_tokens_make_it_a_text_model(chat_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_folder)
    a, b, c = tokenizer.convert_tokens_to_ids(list("abc"))
    table = jnp.zeros((len(tokenizer),) * 2).at[[a, b], [b, c]].set(1)
    for given in (tokenizer, chat_folder):
        model = pardec.wrap(by_table, table, vocab_size=len(table), context=64, end_tokens=c, tokenizer=given)
        result = model.generate("a", raw=True)
        assert (result.text, result.finish_reason) == ("b", "stop")


def own_causal_mask(params, tokens, positions, mask):
    return example("linen")["gpt"].apply(params, tokens, positions, jnp.tri(tokens.shape[1], dtype=bool)[None])


def own_positions(params, tokens, positions, mask):
    return example("linen")["gpt"].apply(params, tokens, jnp.arange(tokens.shape[1])[None], mask)


@pytest.mark.parametrize(("apply", "message"), [(own_causal_mask, "the mask hides"), (own_positions, "arange")])
def test_a_model_that_would_decode_a_tree_wrongly_is_refused(apply, message):
    with pytest.raises(pardec.UsageError, match=message):
        pardec.wrap(apply, example("linen")["params"], **SIZES)


def attending(shape):
    return lambda table, tokens, positions, attend: attend(*[shape(table[tokens])] * 3).reshape(*tokens.shape, -1)


def scanned(table, tokens, positions, attend):
    return jax.lax.scan(lambda x, _: (attend(x, x, x), None), table[tokens][:, :, None], length=2)[0][:, :, 0]


@pytest.mark.parametrize(
    ("apply", "changes", "message"),
    [
        (None, {}, "apply must be a function"),
        (lambda table, tokens: table[tokens], {}, r"apply\(params, tokens, positions, mask\) failed"),
        (lambda table, tokens, *_: table[tokens[:, -1]], {}, "logits for every position"),
        (lambda table, tokens, *_: (table[tokens], None), {}, "returned a tuple"),
        (lambda table, tokens, *_: table[tokens] * jnp.nan, {}, "NaN"),
        (by_table, {"vocab_size": 30}, "set vocab_size"),
        (by_table, {"context": 0.5}, "context must be a whole number"),
        (by_table, {"end_tokens": [32]}, "end_tokens .* at most 31"),
        (by_table, {"params": {"name": "gpt"}}, r"params\['name'\] is a str"),
        (by_table, {"tokenizer": "gpt2"}, "AutoTokenizer"),
        (by_table, {"draft": "gpt2"}, "The draft must be what"),
        (by_table, {"cached": True}, "never calls attend"),
        (attending(lambda x: x), {"cached": True}, r"queries \[B, T, H, D\]"),
        (attending(lambda x: x[:, None]), {"cached": True}, "Transpose"),
        (scanned, {"cached": True}, "inside scan"),
    ],
)
def test_mistakes_in_wrapping(apply, changes, message):
    with pytest.raises(pardec.UsageError, match=message):
        pardec.wrap(apply, **{"params": COUNTING, **SIZES, **changes})


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("self_speculative:method=skip", "shows no layers"),
        ("speculative", "draft="),
        ("eagle", "needs a trained head"),
        ("diffusion", "this one is autoregressive"),
    ],
)
def test_a_strategy_that_needs_more_is_refused(strategy, message):
    with pytest.raises(pardec.UsageError, match=message):
        pardec.wrap(by_table, COUNTING, **SIZES).generate([1], strategy)


def test_a_loaded_model_drafts_for_a_wrapped_one():
    network = tiny_model().engine.model

    def apply(params, tokens, positions, mask):
        return network.module.apply({"params": params}, tokens, positions, mask)

    model = pardec.wrap(apply, network.params, vocab_size=24, context=128, draft=tiny_model())
    result = model.generate([3, 9], "draft_chain:depth=3", max_new_tokens=NEW, temperature=1.0)
    expected = tiny_model().generate([3, 9], "autoregressive", max_new_tokens=NEW, temperature=1.0)
    assert (result.token_ids, result.passes) == (expected.token_ids, NEW // 4)
