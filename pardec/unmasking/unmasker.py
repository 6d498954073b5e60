"""The unmasking step: a pass predicts the open block, and a policy says which of its positions change."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core import contracts
from pardec.core.contracts import each_row
from pardec.core.model import Cache, Model
from pardec.core.options import option
from pardec.core.resources import Resource, TrainedHead
from pardec.core.row import HOLE, Row
from pardec.core.strategy import Step, Strategy
from pardec.errors import UsageError, check_range
from pardec.models.masking import Kind, Masking
from pardec.unmasking import policies
from pardec.unmasking.canvas import Canvas
from pardec.unmasking.policies import parse_policy
from pardec.unmasking.predictions import MAX_REVISIONS, Edit, Predictions
from pardec.unmasking.readings import read
from pardec.unmasking.span import Span, gather

FILTER = "learn2pd"  # the head of the policy `learned`
USUAL_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Unmasker(Strategy):
    """The base of the strategies that unmask a `Canvas` block by block, with any policy.

    As it stands, every pass runs a diffusion model on prompt and canvas. A subclass overrides `span` and `widths`
    to use a KV cache, `inputs` to change what the model is given, and `advance` to change what follows a pass.
    All methods but `start`, `step` and `inputs` work on one row. It has the options `policy`, `order`, `postpone_end`
    and `block`.

    Example:
        This strategy hides all that lies more than one block beyond the open one.

        >>> class ShortSighted(pardec.Unmasker):
        ...     def span(self, canvas, row, cached):
        ...         stop = jnp.minimum(canvas.block.stop + self.block_size(row), canvas.end)
        ...         return super().span(canvas, row, cached)._replace(stop=stop)
    """

    guarantee = "lossy"
    suits: ClassVar[tuple[Kind, ...]] = ("diffusion",)

    policy: str = option("threshold:0.9", "NAME[:NUMBER]: which positions a pass unmasks.")
    order: Literal["confidence", "margin", "entropy", "random"] | None = option(
        None, "Which masks are best: confidence, margin, entropy or random; none is the policy's usual one."
    )
    postpone_end: bool = option(False, "An end token is chosen only when the block predicts nothing else.")
    block: int | None = option(
        None,
        f"Block size; 0 is the whole canvas. none is 0 for an encoder, a block model's own size, or {USUAL_BLOCK}.",
        low=0,
    )
    # The function is part of the hash, so that one that is defined again is compiled again.
    rule: tuple[policies.Policy, tuple[float, ...]] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", parse_policy(self.policy))
        super().__post_init__()

    def check_template(self) -> None:
        """Accepts a template, whose tokens the canvas starts with."""

    def prefills(self, masking: Masking) -> bool:
        """Returns whether the model attends causally to the prompt, as only a block model does."""
        return masking.kind in ("block_diffusion", "set_block") and not masking.aligned

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (TrainedHead(FILTER),) if self.rule[0] is policies.learned else ()

    def filter_block(self, row: Row) -> int | None:
        """Returns the block size that the filter of the policy `learned` was trained for, if that is the policy."""
        if self.rule[0] is not policies.learned:
            return None
        size = row.resources[TrainedHead(FILTER)].sizes["block"]
        if self.block not in (None, size):
            raise UsageError(f"The filter was trained for blocks of {size}. Leave out block={self.block}.")
        return size

    def block_size(self, row: Row) -> int:
        """Returns the number of positions in a block. Blocks count from the prompt's end, unless they are aligned."""
        whole = row.tokens.shape[-1]
        usual = 0 if row.masking.kind == "encoder" else row.masking.block or USUAL_BLOCK
        size = usual if self.block is None else self.block
        return self.filter_block(row) or min(size or whole, whole)

    def window_size(self, row: Row) -> int:
        """Returns how many positions are predicted, from the open block's start on."""
        return self.block_size(row)

    def span(self, canvas: Canvas, row: Row, cached: Int[Array, ""]) -> Span:
        """Says what the next pass runs the model on.

        Args:
            canvas: The canvas, with this pass's block open.
            row: The row, which holds the final tokens.
            cached: The number of entries in its KV cache.

        Returns:
            The span. By default it is prompt and canvas, bidirectional and without a KV cache.
        """
        return Span(start=jnp.int32(0), stop=canvas.end, segments=jnp.zeros_like(canvas.tokens), reused=jnp.int32(0))

    def widths(self, row: Row) -> Sequence[int]:
        """Returns the widths that the pass is compiled for. The largest must hold any span."""
        return (row.tokens.shape[-1],)

    def inputs(self, canvas: Canvas, rows: Row, model: Model) -> Int[Array, "B S"] | Float[Array, "B S E"]:
        """Returns the model's input at every position of a batch, as tokens or as embeddings."""
        return jnp.where(canvas.tokens == HOLE, rows.masking.token, canvas.tokens)

    def start(self, rows: Row) -> Canvas:
        """Returns the first canvases of a batch."""
        return jax.vmap(Canvas.of)(rows)

    def step(self, state: Canvas, rows: Row, model: Model, cache: Cache) -> Step:
        """Runs the model once, lets each row advance, and emits the tokens that have become final."""
        canvas = jax.vmap(self._begin_pass)(state, rows)
        span = jax.vmap(self.span)(canvas, rows, cache.length)
        inputs = self.inputs(canvas, rows, model)
        positions = canvas.block.start[:, None] + jnp.arange(self.window_size(rows))
        masked = jax.vmap(Canvas.is_masked)(canvas, positions)
        wanted = masked | jax.vmap(Canvas.is_revisable)(canvas, positions)

        logits, wanted, cache = span.predict(model, cache, rows, inputs, self.widths(rows), positions, wanted)
        canvas = each_row(self.advance, canvas, rows, logits, masked & wanted)

        unread = rows.length[:, None] + canvas.positions
        return Step(
            tokens=gather(canvas.tokens, unread),
            counts=jax.vmap(self._final_length)(canvas, rows) - rows.length,
            cache=cache,
            state=canvas,
            logprobs=gather(canvas.logprobs, unread),
            unmasked_in=gather(canvas.changed_in, unread),
        )

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        """Changes the canvas after a pass. By default it makes the `predictions`, and calls `unmask` with them.

        Args:
            canvas: The canvas that the pass ran on.
            row: The row, which holds the final tokens.
            logits: The logits for the `window_size` positions from the open block's start on.
            masked: Which of those are masks that the pass predicted.

        Returns:
            The new canvas.
        """
        return self.unmask(canvas, row, self.predictions(canvas, row, logits, masked))

    def predictions(
        self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]
    ) -> Predictions:
        """Draws a token for each position of the window, and works out what a policy sees."""
        positions = canvas.window(len(masked))
        # The noise is new in each pass, or a token that was once passed over would be drawn again and again.
        drawing = canvas.as_row(row).with_fresh_noise(canvas.passes)
        order_key = drawing.with_fresh_noise(0).key
        noise = jax.vmap(lambda position: jax.random.gumbel(jax.random.fold_in(order_key, position)))(positions)

        known = canvas.tokens[positions]
        revisable = canvas.is_revisable(positions) & ~row.done
        drawn, drawn_logprobs, known_logprobs, margin, entropy = read(drawing, logits, positions, masked | revisable)

        scores = {"confidence": drawn_logprobs, "margin": margin, "entropy": -entropy, "random": noise}
        usual_order = "entropy" if self.rule[0] is policies.entropy_bound else "confidence"
        return Predictions(
            masked=masked,
            tokens=jnp.where(masked, drawn, known),
            confidence=jnp.where(masked, jnp.exp(drawn_logprobs), 1),
            margin=jnp.where(masked, margin, 1),
            entropy=jnp.where(masked, entropy, 0),
            noise=noise,
            score=scores[self.order or usual_order],
            rounds=canvas.block.rounds,
            initial_masks=canvas.block.initial_masks,
            revisable=revisable,
            known_confidence=jnp.where(revisable, jnp.exp(known_logprobs), 1),
            written_confidence=jnp.where(positions < canvas.end, jnp.exp(canvas.logprobs[positions]), 1),
            replacements=jnp.where(masked | revisable, drawn, known),
            replacement_confidence=jnp.where(masked | revisable, jnp.exp(drawn_logprobs), 1),
            revisions=canvas.revisions[positions],
            filter=row.resources[TrainedHead(FILTER)] if self.filter_block(row) else None,
        )

    def unmask(self, canvas: Canvas, row: Row, window: Predictions) -> Canvas:
        """Returns the canvas after the policy has acted on the open block, given the window's predictions."""
        seen = window.first(self.block_size(row))
        if self.postpone_end:
            seen = _with_ends_postponed(seen, row)
        function, arguments = self.rule
        name = f"The policy {function.__name__}"
        with contracts.blaming(name):
            result = function(seen, *arguments)

        if isinstance(result, Edit):
            canvas = _revise(canvas, seen, _checked_edit(name, result, seen.masked.shape))
        else:
            chosen = contracts.checked_array(f"{name}'s result", result, jnp.bool_, seen.masked.shape) & seen.masked
            chosen = jnp.where(chosen.any(), chosen, seen.best(1) & seen.masked)
            canvas = canvas.unmask(chosen, seen.tokens, seen.confidence)
        return canvas._replace(block=canvas.block._replace(rounds=canvas.block.rounds + 1))

    def _begin_pass(self, canvas: Canvas, row: Row) -> Canvas:
        """Opens the block that holds the first token which is not final."""
        size = self.block_size(row)
        first = self._final_length(canvas, row)
        origin = 0 if row.masking.aligned else row.prompt_length
        return canvas.begin_pass(first - (first - origin) % size, size)

    def _final_length(self, canvas: Canvas, row: Row) -> Int[Array, ""]:
        """Returns the length of the final text. A token is final once neither it nor one to its left can change."""
        first = canvas.first_undecided
        if not self.prefills(row.masking):
            return first
        # A causal KV cache takes in one block per pass, so a block that a template fills cannot be skipped.
        return jnp.where(first < canvas.end, jnp.minimum(first, canvas.block.stop), first)


def _with_ends_postponed(seen: Predictions, row: Row) -> Predictions:
    """Withholds the end tokens that were drawn, for as long as some mask has drawn another token."""
    is_end = row.is_end(seen.replacements)
    withheld = is_end & (seen.masked & ~is_end).any()
    keeps_token = withheld & seen.revisable
    return dataclasses.replace(
        seen,
        masked=seen.masked & ~withheld,
        replacements=jnp.where(keeps_token, seen.tokens, seen.replacements),
        replacement_confidence=jnp.where(keeps_token, seen.known_confidence, seen.replacement_confidence),
    )


def _revise(canvas: Canvas, seen: Predictions, edit: Edit) -> Canvas:
    """Applies an edit. Each call fills a mask, uses up a revision or closes the block, so decoding ends."""
    unmask = seen.masked & edit.unmask
    remask = seen.revisable & edit.remask
    rewrite = seen.revisable & edit.rewrite & ~remask & (seen.replacements != seen.tokens)
    is_idle = ~(unmask | remask | rewrite).any()
    unmask = jnp.where(is_idle, seen.best(1) & seen.masked, unmask)
    closes = is_idle & ~seen.masked.any()

    canvas = canvas.unmask(unmask, seen.tokens, seen.confidence)
    canvas = canvas.unmask(rewrite, seen.replacements, seen.replacement_confidence)
    canvas = canvas.remask(remask)
    revisions = seen.revisions + (remask | rewrite)
    is_final = (revisions >= edit.max_revisions) | edit.freeze | closes
    return canvas.with_revisable((seen.revisable | unmask) & ~remask & ~is_final, revisions)


def _checked_edit(name: str, edit: Edit, shape: tuple[int, ...]) -> Edit:
    """Returns the edit with arrays of booleans, or says what the policy called `name` got wrong."""
    if isinstance(edit.max_revisions, jax.Array):
        raise UsageError(f"{name}'s max_revisions is an array. Give a Python integer, and use freeze to stop sooner.")
    check_range(f"{name}'s max_revisions", edit.max_revisions, 0, MAX_REVISIONS, whole=True)
    choices: dict[str, Any] = {}
    for field in ("unmask", "remask", "rewrite", "freeze"):
        value = getattr(edit, field)
        is_scalar = isinstance(value, bool) or getattr(value, "ndim", None) == 0
        choices[field] = contracts.checked_array(f"{name}'s {field}", value, jnp.bool_, () if is_scalar else shape)
    return edit._replace(**choices)
