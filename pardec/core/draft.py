"""A model that drafts for the target: a smaller one, or the target itself with fewer bits or layers."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.kernels.target import loops_wait
from pardec.models.cache import chunk_width
from pardec.models.heads.head import IMPOSSIBLE

if TYPE_CHECKING:
    from pardec.core.row import Row

STEP_WIDTH = 2  # of the passes of `next_logits`: after a fully accepted chain, the draft lacks two tokens
LAG_PER_PASS = 8  # on a GPU: the missing tokens that a draft pass takes along, so that no loop need catch up


class DraftCache(NamedTuple):
    """A draft model's KV cache, and the tokens that it was computed from."""

    cache: Any
    tokens: Int[Array, "B S"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draft:
    """A draft model inside a program. It uses the target's vocabulary, and may be called inside a JAX loop.

    `prefill` and `next_logits` are all that a chain needs. The other methods are for trees and for skipping layers.

    Attributes:
        model: The model itself.
        vocab_size: The size of the logits that it returns. The model's own vocabulary may be padded otherwise.

    Example:
        >>> draft = rows.resources[pardec.DraftModel()]
        >>> logits, draft_cache = draft.next_logits(rows, draft.prefill(rows))
    """

    model: Any
    vocab_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, model: Any, vocab_size: int, bits: int | None = None) -> "Draft":
        return cls(model if bits is None else model.quantized(bits), vocab_size)

    @property
    def context(self) -> int:
        """The number of positions beyond which it cannot draft."""
        return self.model.context

    @property
    def hidden_size(self) -> int:
        """The size of its hidden states."""
        return self.model.hidden_size

    def prefill(self, rows: "Row") -> DraftCache:
        """Prefills the draft model. Call it in `start`.

        A draft with an encoder reads the rows' source. One without leaves out the tokens of their images.

        Args:
            rows: The batch.

        Returns:
            The draft's KV cache for `next_logits`, which holds each row but for its newest token.

        Example:
            >>> def start(self, rows):
            ...     return rows.resources[pardec.DraftModel()].prefill(rows)
        """
        cache = self.empty_cache(*rows.tokens.shape)
        tokens = rows.tokens
        lengths = rows.length - 1
        skips_images = rows.masking.source == "image" and cache.source is None
        if skips_images:
            is_image = (tokens == rows.masking.image_token) | (tokens >= self.model.vocab_size)
            is_image &= jnp.arange(tokens.shape[1]) < lengths[:, None]
            tokens = jnp.take_along_axis(tokens, jnp.argsort(is_image, 1), 1)
            omitted = is_image.sum(1, jnp.int32)
            # As if the images came first, so that the text ends at its true position.
            tokens = jax.vmap(jnp.roll)(tokens, omitted)
            cache = cache.omit(omitted)
        elif rows.encoder_input is not None:
            cache = self.model.encode(rows.encoder_input, tokens, cache)
        return DraftCache(self.catch_up(cache, tokens, lengths, chunk_width(len(tokens))), rows.tokens)

    def next_logits(
        self, rows: "Row", draft_cache: DraftCache, wanted: Bool[Array, " B"] | bool = True, may_lag: bool = False
    ) -> tuple[Float[Array, "B V"], DraftCache]:
        """Predicts the token after each row's last one.

        The cache first drops what the row no longer holds, so rejected draft tokens need no care.

        Args:
            rows: The batch, with any draft tokens appended.
            draft_cache: What `prefill` or the last call returned.
            wanted: The rows to run. The others, and rows beyond the draft's context, get logits that mean nothing.
            may_lag: An optimisation for GPUs, which is safe to leave off. The draft then takes exactly one pass, which
                spares a wait for the host. A row with more than 8 new tokens gets an earlier position's logits, until
                later calls have caught up.

        Returns:
            The logits, and the cache with the whole row in it.

        Example:
            >>> logits, draft_cache = draft.next_logits(rows, draft_cache)
            >>> rows = rows.with_token(rows.sample(logits, rows.length))
        """
        hidden, draft_cache = self.next_hidden(rows, draft_cache, wanted, may_lag)
        return self.logits(hidden[:, None], self._runs(rows, wanted)[:, None])[:, 0], draft_cache

    def next_hidden(
        self, rows: "Row", draft_cache: DraftCache, wanted: Bool[Array, " B"] | bool = True, may_lag: bool = False
    ) -> tuple[Float[Array, "B E"], DraftCache]:
        """Computes the hidden state of each row's last token. It is `next_logits` without the LM head.

        Args:
            rows: The batch, with any draft tokens appended.
            draft_cache: What `prefill` or the last call returned.
            wanted: The rows to run.
            may_lag: See `next_logits`.

        Returns:
            The hidden states, and the cache with the whole row in it.

        Example:
            >>> hidden, draft_cache = draft.next_hidden(rows, draft_cache)
        """
        agreeing = (draft_cache.tokens == rows.tokens).cumprod(1).sum(1)
        cache = draft_cache.cache.truncate(jnp.minimum(agreeing, rows.length - 1))
        lengths = jnp.where(self._runs(rows, wanted), rows.length, 0)
        if may_lag and loops_wait():
            hidden, cache = self._run_chunk(cache, rows.tokens, lengths, LAG_PER_PASS)
        else:
            hidden, cache = self._run_up_to(cache, rows.tokens, lengths, STEP_WIDTH)
        return hidden, DraftCache(cache, rows.tokens)

    def next_logits_on(
        self,
        rows: "Row",
        cache: Any,
        scratch: Any,
        wanted: Bool[Array, " B"],
        skipped: Bool[Array, "B layers 2"] | None = None,
    ) -> tuple[Float[Array, "B V"], Any]:
        """Predicts the token after each row's last one, with a `SelfDraft` that only reads a KV cache of the text.

        Call it first for the root, and then once for each draft token that is appended.

        Args:
            rows: The batch, with any draft tokens appended.
            cache: A KV cache of the text before the root, such as the target's own.
            scratch: What `empty_scratch` or the last call returned. It needs a slot for each call.
            wanted: The rows to run.
            skipped: For each layer, whether its attention and its MLP are left out.

        Returns:
            The logits, and the scratch entries with the last token's keys and values.

        Example:
            >>> scratch = draft.empty_scratch(len(rows.done), slots=4)
            >>> logits, scratch = draft.next_logits_on(rows, cache, scratch, ~rows.done)
        """
        slots = (rows.length - 1 - cache.length)[:, None]
        sees = jnp.arange(scratch.positions.shape[1]) <= slots[..., None]
        slots = jnp.where(wanted[:, None], slots, -1)
        positions = rows.length[:, None] - 1
        hidden, scratch = self.extend(rows.root[:, None], positions, slots, sees, cache, scratch, skipped)
        return self.logits(hidden, wanted[:, None])[:, 0], scratch

    def agreement(
        self, rows: "Row", cache: Any, window: int, wanted: Bool[Array, " B"], skipped: Bool[Array, "B layers 2"]
    ) -> Float[Array, " B"]:
        """Measures how well a `SelfDraft` predicts the latest tokens when it skips some layers.

        Args:
            rows: The batch.
            cache: The target's KV cache.
            window: How many of each row's last tokens are predicted, all in one pass.
            wanted: The rows to run.
            skipped: For each layer, whether its attention and its MLP are left out.

        Returns:
            For each row, the share of those tokens that `rows.sample` draws from the draft's logits too.

        Example:
            >>> is_better = draft.agreement(rows, cache, 32, ~rows.done, candidate) > best_agreement
        """
        first = rows.length - 1 - window
        positions = (first[:, None] + jnp.arange(window)).clip(0)
        slots = jnp.where(wanted[:, None], jnp.arange(window), -1)
        sees = jnp.tile(jnp.tri(window, dtype=bool), (len(first), 1, 1))
        before = cache.truncate(first.clip(0))
        scratch = self.empty_scratch(len(first), window)
        hidden, _ = self.extend(rows.at(positions), positions, slots, sees, before, scratch, skipped)
        predicted = rows.sample_each(self.logits(hidden, slots >= 0), positions + 1)
        return (predicted == rows.at(positions + 1)).mean(1)

    def run_layers(
        self,
        layers: range,
        inputs: Int[Array, "B T"] | Float[Array, "B T E"],
        positions: Int[Array, "B T"],
        mask: Bool[Array, "B T T"],
        cache: Any,
    ) -> Float[Array, "B T E"]:
        """Runs a range of layers. Nothing is cached.

        Args:
            layers: The layers, counted from 0.
            inputs: The residual stream before them, or the tokens if they start at layer 0.
            positions: The position of each token.
            mask: Which of the new tokens each one attends to, besides the KV cache.
            cache: The KV cache, which is only read.

        Returns:
            The residual stream after those layers. `final_norm` turns it into hidden states.

        Example:
            >>> stream = draft.run_layers(range(4), tokens, positions, mask, cache)
            >>> logits = draft.logits(draft.final_norm(stream))
        """
        return self.model.run_layers(layers, inputs, positions.clip(0, self.context - 1), mask, cache)

    def __call__(
        self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"], mask: Bool[Array, "B T T"], cache: Any
    ) -> tuple[Float[Array, "B T E"], Any]:
        """Runs one pass, as `Model` does."""
        return self.model(*self._in_range(tokens, positions), mask, cache)

    def empty_cache(self, batch: int, capacity: int) -> Any:
        """Returns a KV cache with room for `capacity` tokens in each row, or for the context if that is less."""
        return self.model.empty_cache(batch, min(capacity, self.context))

    def catch_up(self, cache: Any, tokens: Int[Array, "B S"], lengths: Int[Array, " B"], width: int) -> Any:
        """Brings a KV cache up to `lengths` tokens in passes of `width`, as far as the context allows."""
        return self._run_up_to(cache, tokens, lengths.clip(max=min(self.context, tokens.shape[1])), width)[1]

    def logits(
        self, hidden: Float[Array, "B T E"], wanted: Bool[Array, "B T"] | None = None, first: int | None = None
    ) -> Float[Array, "B T V"]:
        """Applies the LM head, for the `first` ids only if that is given. Other ids are all but impossible."""
        logits = self.model.logits(hidden, wanted, min(first or self.vocab_size, self.vocab_size))
        return jnp.pad(logits, [(0, 0), (0, 0), (0, self.vocab_size - logits.shape[2])], constant_values=IMPOSSIBLE)

    def exit_logits(self, layer_input: Float[Array, "B T E"], wanted: Bool[Array, "B T"]) -> Float[Array, "B T V"]:
        """Returns the logits of an early exit before the layer that has this input."""
        return self.logits(self.final_norm(layer_input), wanted)

    def final_norm(self, stream: Float[Array, "*rows E"]) -> Float[Array, "*rows E"]:
        """Turns the residual stream at any layer into hidden states."""
        return self.model.final_norm(stream)

    def rounding_errors(
        self, logits: Float[Array, "B T V"], hidden: Float[Array, "B T E"], ids: Int[Array, "B T k"]
    ) -> Float[Array, "B T k"]:
        """Returns what the logits of those ids have lost to a quantized LM head."""
        is_possible = jnp.take_along_axis(logits, ids, 2) > IMPOSSIBLE
        return jnp.where(is_possible, self.model.rounding_errors(logits, hidden, ids), 0)

    def empty_scratch(self, batch: int, slots: int) -> Any:
        """Returns scratch entries for `extend`. As `cache.with_pending(scratch)`, any of them can be committed."""
        return self.model.empty_scratch(batch, slots)

    def extend(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        slots: Int[Array, "B T"],
        sees: Bool[Array, "B T M"],
        cache: Any,
        scratch: Any,
        skipped: Bool[Array, "B layers 2"] | None = None,
    ) -> tuple[Float[Array, "B T E"], Any]:
        """Runs one pass over new nodes of a growing tree.

        Args:
            tokens: The nodes' tokens.
            positions: Their positions.
            slots: Where their keys and values go in `scratch`. A negative slot is padding.
            sees: The slots that each node attends to, besides the whole cache.
            cache: The KV cache of the text.
            scratch: The entries of the nodes that were run before.
            skipped: For each layer, whether its attention and its MLP are left out. What all rows skip is not run.

        Returns:
            The hidden states, and the scratch entries with the new ones.
        """
        return self.model.extend(*self._in_range(tokens, positions), slots, sees, cache, scratch, skipped)

    def _runs(self, rows: "Row", wanted: Bool[Array, " B"] | bool) -> Bool[Array, " B"]:
        return wanted & ~rows.done & (rows.length <= min(self.context, rows.tokens.shape[1]))

    def _in_range(self, tokens: Array, positions: Array) -> tuple[Array, Array]:
        return tokens.clip(0, self.model.vocab_size - 1), positions.clip(0, self.context - 1)

    def _run_up_to(self, cache: Any, tokens: Array, lengths: Array, width: int) -> tuple[Float[Array, "B E"], Any]:
        """Also returns the hidden state of each row's last token."""

        def is_behind(carry: tuple[Array, Any]) -> Array:
            return (carry[1].length < lengths).any()

        def run_chunk(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            last_hidden, cache = carry
            hidden, longer = self._run_chunk(cache, tokens, lengths, width)
            return jnp.where((cache.length < lengths)[:, None], hidden, last_hidden), longer

        return jax.lax.while_loop(is_behind, run_chunk, (jnp.zeros((len(tokens), self.model.hidden_size)), cache))

    def _run_chunk(self, cache: Any, tokens: Array, lengths: Array, width: int) -> tuple[Float[Array, "B E"], Any]:
        positions = cache.length[:, None] + jnp.arange(width, dtype=jnp.int32)
        valid = positions < lengths[:, None]
        chunk = jnp.take_along_axis(tokens, positions, 1, mode="clip")
        hidden, cache = self(chunk, positions, jnp.tri(width, dtype=bool) & valid[:, :, None], cache)
        return hidden[jnp.arange(len(hidden)), valid.sum(1) - 1], cache.commit(valid)
