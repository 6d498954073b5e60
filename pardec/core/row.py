"""One sequence being decoded: what a strategy may know about it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pardec.core import contracts
from pardec.core.processors import Logits
from pardec.core.resources import Resources
from pardec.core.sampling import Sampler
from pardec.kernels.target import loops_wait
from pardec.models.encoders.encoder import Source
from pardec.models.masking import Masking

HOLE = -1  # in place of a token that is not decided yet


def _also_batched(method: Callable[..., Any]) -> Callable[..., Any]:
    """On a batch, maps the method over the rows and over the leading axis of its arguments."""

    @functools.wraps(method)
    def mapped(row: "Row", *arguments: Any, **named: Any) -> Any:
        return (jax.vmap(method) if row.length.ndim else method)(row, *arguments, **named)

    return mapped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Row:
    """One sequence with its sampling settings. A batch is the same class with a leading axis on every array.

    All methods but `top_samples` also work on a batch. Their array arguments then have that axis too.

    Attributes:
        tokens: The prompt and then the output, in a longer buffer.
        length: How many of `tokens` count.
        prompt_length: How many of those are the prompt.
        limit: The length at which decoding stops.
        end_tokens: The tokens at which it stops sooner.
        done: Whether it has stopped.
        key: The source of its noise, from the seed and the prompt's index.
        source: An encoder-decoder's source text, and then -1. For other models it is empty.
        encoder_input: During `start`, the text, sound or images that a draft model's encoder reads too.
        resources: The values of the strategy's `required_resources`, by key.
        vocab_size: The size of the target's vocabulary.
        hidden_size: The size of its hidden states.
        num_layers: The number of its layers.
        masking: Its kind, and its mask token.

    Example:
        >>> row = row.with_token(row.sample(logits, row.length))
    """

    tokens: Int[Array, " S"]
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]
    limit: Int[Array, ""]
    end_tokens: Int[Array, " ends"]
    done: Bool[Array, ""]
    key: PRNGKeyArray
    sampler: Sampler
    processor_states: tuple[Any, ...]
    source: Int[Array, " M"]
    encoder_input: Source | None
    resources: Resources
    vocab_size: int = dataclasses.field(metadata={"static": True})
    hidden_size: int = dataclasses.field(metadata={"static": True})
    num_layers: int = dataclasses.field(metadata={"static": True})
    masking: Masking = dataclasses.field(metadata={"static": True})

    @property
    @_also_batched
    def root(self) -> Int[Array, ""]:
        """The newest token. It is not yet in the KV cache, and every pass starts from it."""
        return self.tokens[self.length - 1]

    @_also_batched
    def at(self, positions: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Returns the tokens at those positions, and -1 outside the sequence."""
        return jnp.where((positions >= 0) & (positions < self.length), self.tokens[positions], -1)

    def recent(self, count: int) -> Int[Array, " count"]:
        """Returns the last `count` tokens, newest first, and -1 for those that it lacks."""
        return self.at(self.length[..., None] - 1 - jnp.arange(count))

    @_also_batched
    def is_end(self, tokens: Int[Array, " N"]) -> Bool[Array, " N"]:
        """Returns which of the tokens are end tokens."""
        return (tokens[:, None] == self.end_tokens).any(1) & (tokens != HOLE)

    @_also_batched
    def sample(self, logits: Logits, position: Int[Array, ""]) -> Int[Array, ""]:
        """Draws the token that plain decoding would put at a position, with the processors, temperature and filters.

        The Gumbel noise depends only on the row's key and the position. So every strategy draws the same token, and a
        draft token that is drawn from similar logits is likely to be accepted.

        Args:
            logits: The logits that predict it.
            position: Its position, which for the next token is `length`.

        Returns:
            The token.
        """
        return self.sampler.sample(self._processed(logits, position), jax.random.fold_in(self.key, position))

    @_also_batched
    def sample_each(self, logits: Float[Array, "N V"], positions: Int[Array, " N"]) -> Int[Array, " N"]:
        """Samples at several positions at once. The processors see none of these tokens."""
        return jax.vmap(self.sample)(logits, positions)

    def top_samples(self, logits: Logits, position: Int[Array, ""], count: int) -> tuple[Array, Int[Array, " k"]]:
        """Returns one row's top-k logits after its Gumbel noise is added, and their tokens. The first is `sample`'s."""
        key = jax.random.fold_in(self.key, position)
        return self.sampler.top_samples(self._processed(logits, position), key, count)

    @_also_batched
    def processed(self, logits: Logits, position: Int[Array, ""] | None = None) -> Logits:
        """Returns the logits after the processors and before temperature and filters, by default for the next token."""
        return self._processed(logits, self.length if position is None else position)

    @_also_batched
    def probabilities(self, logits: Logits) -> Float[Array, " V"]:
        """Returns the distribution that the next token is drawn from. It is one-hot when decoding is greedy."""
        return self.sampler.probabilities(self.processed(logits))

    @_also_batched
    def confidence(self, logits: Logits) -> Float[Array, ""]:
        """Returns the next token's highest probability, after the processors and before temperature and filters."""
        return jax.nn.softmax(self.processed(logits)).max()

    @_also_batched
    def append(self, tokens: Int[Array, " N"], count: Int[Array, ""] | int) -> Self:
        """Returns the row with the first `count` of `tokens` added, and its processors advanced by them."""
        slots = self.length + jnp.arange(len(tokens))
        return dataclasses.replace(
            self,
            tokens=self.tokens.at[slots].set(tokens, mode="drop"),
            length=self.length + count,
            processor_states=self._advanced(jnp.asarray(tokens), count),
        )

    @_also_batched
    def with_token(self, token: Int[Array, ""]) -> Self:
        """Returns the row with one more token."""
        return self.append(token[None], 1)

    @_also_batched
    def with_fresh_noise(self, number: Int[Array, ""]) -> Self:
        """Returns the row with noise that is independent of plain decoding's, and of that of any other `number`."""
        beyond_positions = jax.random.fold_in(self.key, 2**32 - 1)
        return dataclasses.replace(self, key=jax.random.fold_in(beyond_positions, number))

    @_also_batched
    def with_processors_started(self) -> Self:
        """Returns the row with each processor's state after the prompt."""
        states = []
        for processor in self.sampler.processors:
            with contracts.blaming(method := f"{processor.name}.init"):
                states.append(contracts.checked_state(method, processor.init(self), first=True))
        return dataclasses.replace(self, processor_states=tuple(states))

    def _processed(self, logits: Logits, position: Int[Array, ""]) -> Logits:
        for processor, state in zip(self.sampler.processors, self.processor_states, strict=True):
            with contracts.blaming(method := f"{processor.name}.apply"):
                changed = processor.apply(state, logits, self, position)
            logits = contracts.checked_array(f"{method}'s result", changed, jnp.float32, logits.shape)
        return logits

    def _advanced(self, tokens: Int[Array, " N"], count: Int[Array, ""] | int) -> tuple[Any, ...]:
        if not (jax.tree.leaves(self.processor_states) and len(tokens)):
            return self.processor_states

        def advance(index: Array, states: tuple[Any, ...]) -> tuple[Any, ...]:
            advanced = []
            for processor, state in zip(self.sampler.processors, states, strict=True):
                with contracts.blaming(method := f"{processor.name}.advance"):
                    advanced.append(contracts.checked_state(method, processor.advance(state, tokens[index]), state))
            return tuple(advanced)

        def advance_if_counted(index: Array, states: tuple[Any, ...]) -> tuple[Any, ...]:
            return jax.tree.map(functools.partial(jnp.where, index < count), advance(index, states), states)

        if loops_wait():
            return jax.lax.fori_loop(0, len(tokens), advance_if_counted, self.processor_states)
        return jax.lax.fori_loop(0, count, advance, self.processor_states)
