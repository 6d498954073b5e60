"""The transformer as a Flax user meets it."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pardec
from pardec.kernels import choose_kernels
from pardec.models import MLP, Attention, Block, ModelConfig, Network, Rope, Transformer
from pardec.models.blocks.recurrent import ShortConvolution
from pardec.models.tiny import TINY, tiny_transformer

BLOCK = Block(Attention(num_heads=2, num_kv_heads=1, head_size=8, rope=Rope.of(8)), MLP(32))
CONFIG = ModelConfig(vocab_size=12, context=64, hidden_size=16, layers=(BLOCK,) * 2)
RECURRENT = dataclasses.replace(CONFIG, layers=(Block(ShortConvolution(16), MLP(32)),))
TOKENS = jnp.arange(12)[None]


class Mixture(nn.Module):
    """A feed-forward part of plain Linen layers."""

    @nn.compact
    def __call__(self, x, now):
        experts = nn.DenseGeneral((2, x.shape[-1]))(x)
        return x + (nn.softmax(nn.Dense(2)(x))[..., None] * nn.gelu(experts)).sum(-2)


@pytest.mark.parametrize("layers", [CONFIG.layers, (BLOCK, Block(BLOCK.mixer, Mixture()))], ids=["alike", "swapped"])
def test_optax_trains_it_and_it_decodes_what_it_learnt(layers):
    module = Transformer(dataclasses.replace(CONFIG, layers=layers))
    variables = jax.jit(module.init)(jax.random.key(0), TOKENS)
    optimizer = optax.adam(0.02)

    def loss(variables):
        logits = module.apply(variables, TOKENS[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()

    def update(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (trained, _), _ = jax.lax.scan(update, (variables, optimizer.init(variables)), length=40)
    assert all(jax.tree.leaves(jax.tree.map(lambda old, new: bool((old != new).any()), variables, trained)))
    model = pardec.wrap(module.apply, trained, vocab_size=12, context=64)
    assert model.generate([0, 1], "jacobi", max_new_tokens=10).token_ids == list(range(2, 12))


def test_a_cache_and_unscanned_layers_give_the_same_logits():
    module = Transformer(CONFIG)
    params = jax.jit(module.init)(jax.random.key(0), TOKENS)["params"]
    whole = jax.jit(module.apply)({"params": params}, TOKENS)

    @jax.jit
    def in_two_passes(params):
        _, cache = module.apply({"params": params}, TOKENS[:, :5], cache=module.empty_cache(1, 16))
        return module.apply({"params": params}, TOKENS[:, 5:], cache=cache.commit(jnp.ones((1, 5), bool)))[0]

    np.testing.assert_allclose(in_two_passes(params), whole[:, 5:], atol=1e-5)
    first, second = (jax.tree.map(lambda x, at=at: x[at : at + 1], params["layers"]) for at in (0, 1))
    unscanned = jax.jit(module.clone(scan_layers=False).apply)
    np.testing.assert_allclose(
        unscanned({"params": params | {"layers": first, "layers_1": second}}, TOKENS), whole, atol=1e-5
    )


def lowered(network):
    def forward(network, tokens):
        return network(tokens, tokens, jnp.tri(12, dtype=bool)[None], network.empty_cache(1, 16))[0]

    return jax.jit(forward).lower(network, TOKENS)


def test_the_program_does_not_grow_with_depth():
    shallow, deep = (tiny_transformer(choose_kernels(), layers=TINY.layers * count) for count in (2, 12))
    assert len(lowered(deep).as_text().splitlines()) == len(lowered(shallow).as_text().splitlines())


def test_a_profile_has_the_layers_names():
    text = lowered(tiny_transformer(choose_kernels())).compile().as_text()
    for name in ("layers", "mixer", "attention_output", "feed_forward", "down", "final_norm"):
        assert f"/{name}/" in text, name


def test_an_unmerged_lora_counts_on_every_back_end():
    network = tiny_transformer(choose_kernels())
    rng = np.random.default_rng(0)
    a = rng.normal(size=(2, TINY.hidden_size)).astype(np.float32)
    b = rng.normal(size=(TINY.vocab_size, 2)).astype(np.float32)
    hidden = rng.normal(size=(1, 3, TINY.hidden_size)).astype(np.float32)
    adapted = network.with_params(network.params | {"head": network.params["head"] | {"a": a, "b": b}})
    weight = np.asarray(network.plain_params()["head"]["weight"], np.float64)
    np.testing.assert_allclose(jax.jit(Network.logits)(adapted, hidden), hidden @ (weight + b @ a).T, atol=1e-4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda init: init(TOKENS[0]), r"Give integer tokens \[B, T\]"),
        (lambda init: init(jnp.zeros((1, 65), int)), "do not fit the context of 64"),
        (lambda init: init(TOKENS, TOKENS[:, :3]), r"Give \[1, 12\]"),
        (lambda init: init(TOKENS, TOKENS, jnp.ones((1, 12, 12))), "Give booleans"),
        (lambda _: dataclasses.replace(CONFIG, layers=2), "a Block for each layer"),
        (lambda _: Attention(num_heads=4, num_kv_heads=3, head_size=8), "does not divide"),
        (lambda _: Attention(4, 2, 16, Rope.of(16), rotary_size=8), r"use Rope.of\(8\)"),
        (lambda _: Transformer(RECURRENT).empty_cache(1, 4).entries_of(-1), "Layer -1 .* caches no keys and values"),
        (lambda _: Network(Transformer(CONFIG), {}).with_params({}), "lack embedding/weight"),
    ],
)
def test_mistakes(misuse, message):
    with pytest.raises(pardec.UsageError, match=message):
        misuse(lambda *arguments: Transformer(CONFIG).init(jax.random.key(0), *arguments))
