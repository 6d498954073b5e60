"""Masked models whose predictions are known: functions of the canvas, which they read from the pass and the cache."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import pardec
from pardec.kernels.operands import Rule
from pardec.kernels.xla import Kernels
from pardec.models.cache import Cache
from pardec.models.draft import StoredModel
from pardec.models.masking import Masking
from pardec.models.tiny import TINY, tiny_transformer
from pardec.text.tokenizer import Tokenizer

VOCABULARY, MASK, X, END, OTHER_END = 16, 15, 14, 13, 12
ITEMS = [3, 7, 1, 0, 5, 2, 6, 4]
N = len(ITEMS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Denoiser:
    """`law` takes a row's canvas, with -1 where nothing was fed, and gives probabilities by position."""

    table: jax.Array
    law: object = dataclasses.field(metadata={"static": True})
    hidden_size = VOCABULARY
    num_layers = 1

    def empty_cache(self, batch, capacity):
        return Cache.of_sizes(Kernels(), batch, capacity, layers=1, kv_heads=1, head_size=1)

    def __call__(self, tokens, positions, mask, cache):
        tokens = tokens.argmax(2) if tokens.ndim == 3 else tokens  # a blended mask is still a mask
        size = cache.positions.shape[1]
        live = mask.document >= 0 if isinstance(mask, Rule) else jnp.diagonal(mask, axis1=1, axis2=2)
        cached = jnp.where(jnp.arange(size) < cache.length[:, None], cache.positions, size)
        rows = jnp.arange(len(tokens))[:, None]
        canvas = (
            jnp.full(cached.shape, -1).at[rows, cached].set(cache.layer(0).keys[0, :, 0, :, 0].astype(int), mode="drop")
        )
        canvas = canvas.at[rows, jnp.where(live, positions, size)].set(tokens, mode="drop")
        entries = (tokens[..., None, None].astype(float),)
        cache = cache.with_entries(entries, entries, positions, jnp.zeros(tokens.shape))
        return jnp.log(jax.vmap(self.law)(canvas)[rows, positions] + 1e-30), cache

    def embed(self, tokens):
        return one_hot(tokens)

    def logits(self, hidden, wanted=None):
        return hidden


@functools.cache
def denoiser(law, kind="diffusion", ends=(), context=32):
    masking, model = Masking(kind, MASK, block=N if "block" in kind else None), Denoiser(jnp.zeros(1), law)
    return pardec.LanguageModel(
        lambda: model, Tokenizer(), vocab_size=VOCABULARY, context=context, end_tokens=ends, masking=masking
    )


def one_hot(tokens):
    return jax.nn.one_hot(tokens, VOCABULARY)


def copying(canvas):
    return one_hot(jnp.roll(canvas, N))


def shuffling(canvas):
    unused = one_hot(canvas[:N]).sum(0) * (one_hot(canvas[N:]).sum(0) == 0)
    return jnp.tile(unused / unused.sum().clip(1), (len(canvas), 1))


def shuffling_given_the_others(canvas):
    """Also predicts the known positions, each as if it alone were masked."""
    answer = one_hot(canvas).at[:N].set(0)
    unused = one_hot(canvas[:N]).sum(0) * (answer.sum(0) - answer == 0)
    return unused / unused.sum(1, keepdims=True).clip(1)


def replacing(canvas):
    chance = (canvas != X).all() / (canvas == MASK).sum().clip(1)
    return (1 - chance) * copying(canvas) + chance * one_hot(X)


def changing_its_mind(canvas):
    """After a prompt of one token it predicts 1, END, 3, 4 while the last is masked, and from then on 1, 2, 5, 4."""
    answer = jnp.where(canvas[4] == MASK, jnp.array([0, 1, END, 3, 4]), jnp.array([0, 1, 2, 5, 4]))
    chance = jnp.where(canvas[4] == MASK, 0.6, 0.9)
    likeliest = one_hot(jnp.pad(answer, (0, len(canvas) - len(answer))))
    return chance * likeliest + (1 - chance) * one_hot(11)


@pardec.policy
def second_thoughts(seen, rewrite_from=0):
    """Unmasks all. A token that the model doubts is re-masked, or from that place of the block on rewritten."""
    doubted = seen.known_confidence < 0.1
    is_early = jnp.arange(len(doubted)) < rewrite_from
    return pardec.Edit(unmask=True, remask=doubted & is_early, rewrite=doubted)


def scripted(*rows):
    """After a prompt of one token, each position has its own (token, probability). The rest is spread over 0 to 9."""
    table = np.zeros((32, VOCABULARY))
    for position, (token, chance) in enumerate(rows, 1):
        table[position, :10] = (1 - chance) / 10
        table[position, token] += chance
    return lambda canvas: jnp.asarray(table)


@functools.cache
def tiny_masked(kind, shifted=False, layers=2):
    model = tiny_transformer(pardec.kernels.choose_kernels(), layers=TINY.layers[-layers:])
    masking = Masking(kind, TINY.vocab_size - 1, shifted, 4 if "block" in kind else None)
    sizes = {
        "vocab_size": TINY.vocab_size,
        "context": 64,
        "end_tokens": (),
        "masking": masking,
        "kernels": model.kernels,
    }
    judge = StoredModel(TINY, pardec.models.tiny.tiny_weights(), TINY.vocab_size)
    return pardec.LanguageModel(lambda: model, Tokenizer(), heads={"model": judge}, **sizes)


@jax.jit
def _dense_pass(network, inputs, mask):
    hidden, _ = network(inputs[None], jnp.arange(len(mask))[None], mask[None], network.empty_cache(1, 1))
    return network.logits(hidden)[0]


def uncached_logs(model, inputs, labels=None):
    """The law of each position's own token, from one pass in which a token sees those with no larger label."""
    size, inputs = len(inputs), np.asarray(inputs)
    labels, mask = np.zeros(size) if labels is None else np.asarray(labels), np.zeros((64, 64), bool)
    mask[:size, :size] = labels <= labels[:, None]
    padded = np.pad(inputs, [(0, 64 - size)] + [(0, 0)] * (inputs.ndim - 1))
    logits = np.roll(
        np.array(_dense_pass(model.engine.model, padded, mask), np.float64)[:size], model.masking.shifted, 0
    )
    logits[:, model.masking.token] = -np.inf
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)
