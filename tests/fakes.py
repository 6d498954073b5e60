"""Models whose output is known in advance, and drafters that follow a script."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pardec
from pardec.drafting.drafter import Drafter
from pardec.drafting.tree import Tree
from pardec.kernels import choose_kernels
from pardec.models import Block
from pardec.models.cache import Cache
from pardec.models.tiny import TINY, tiny_transformer
from pardec.text.tokenizer import Tokenizer


class TableModel(NamedTuple):
    """Its logits are a row of a table, chosen by the last token."""

    table: jax.Array
    num_layers = 0

    @property
    def hidden_size(self):
        return len(self.table)

    def empty_cache(self, batch, capacity):
        return Cache.of_stacks(choose_kernels("xla"), batch, capacity, [])

    def __call__(self, inputs, positions, mask, cache):
        return self.table[inputs], cache.with_entries([], [], positions, jnp.zeros(inputs.shape))

    def logits(self, hidden, wanted=None):
        return hidden


def table_model(table, end_tokens=(), tokenizer=None, context=128):
    model = TableModel(jnp.asarray(table, jnp.float32))
    sizes = {"vocab_size": len(table), "context": context, "end_tokens": end_tokens}
    return pardec.LanguageModel(lambda: model, tokenizer or Tokenizer(), **sizes)


def counting_model(end_tokens=(), **options):
    """The next token is the last one plus 1."""
    return table_model(10 * np.roll(np.eye(64), 1, axis=1), end_tokens, **options)


def constant_model(logits):
    return table_model(np.tile(logits, (len(logits), 1)))


def tiny_layers(attention=None, mlp=None):
    """The tiny model's blocks, with other attributes."""
    return tuple(
        Block(block.mixer.clone(**attention or {}), block.feed_forward.clone(**mlp or {})) for block in TINY.layers
    )


@functools.cache
def tiny_model(kernels="auto", context=TINY.context):
    model = tiny_transformer(choose_kernels(kernels), context=context)
    return pardec.LanguageModel(lambda: model, Tokenizer(), vocab_size=TINY.vocab_size, context=context, end_tokens=())


@jax.jit
def _uncached_logits(model, tokens):
    size = len(tokens)
    hidden, _ = model(tokens[None], jnp.arange(size)[None], jnp.tri(size, dtype=bool)[None], model.empty_cache(1, 1))
    return model.logits(hidden)[0]


def next_logits(model, tokens):
    """For every prefix of `tokens`, from one causal pass with no cache and no engine."""
    padded = np.pad(np.array(tokens, np.int32), (0, -len(tokens) % 128))
    return np.array(_uncached_logits(model.engine.model, padded))[: len(tokens)]


def plain_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(next_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@dataclasses.dataclass(frozen=True)
class Counter(Drafter):
    """The oracle for `counting_model`."""

    name = "counter"
    length: int = 8

    def propose(self, state, row):
        return Tree.chain(row.root + 1 + jnp.arange(self.length))


@dataclasses.dataclass(frozen=True)
class Scripted(Drafter):
    """Knows the whole text, and is right for `right` of its `length` guesses."""

    name = "scripted"
    text: tuple[int, ...]
    length: int
    right: int

    def propose(self, state, row):
        ahead = jnp.arange(self.length)
        return Tree.chain((jnp.array(self.text)[row.length + ahead] + (ahead >= self.right)) % row.vocab_size)
