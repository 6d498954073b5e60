"""Unmask: a pass predicts a block's masks, and a policy says which predictions stand."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core import contracts
from pardec.core.contracts import each_row
from pardec.core.model import Model
from pardec.core.options import option
from pardec.core.ranking import top_k
from pardec.core.resources import Resource, TrainedHead
from pardec.core.row import HOLE, Row
from pardec.core.strategy import Step, Strategy
from pardec.errors import UsageError
from pardec.models.cache import Cache
from pardec.unmasking import policies
from pardec.unmasking.canvas import Canvas, Stretch, hand_over, predict
from pardec.unmasking.policies import Predictions, parse_policy

FILTER = "learn2pd"  # the head of the policy `learned`
POLICY_HELP = "NAME[:NUMBER]: which masks a pass replaces."


@dataclasses.dataclass(frozen=True)
class Unmasker(Strategy):
    """Subclasses say how large a block is, and what a pass feeds and caches. The state is a `Canvas`."""

    guarantee = "lossy"

    policy: str = option("threshold:0.9", POLICY_HELP)
    order: Literal["confidence", "margin", "entropy", "random"] | None = option(
        None, "Which masks are best: confidence, margin, entropy or random; none is the policy's usual one."
    )
    postpone_end: bool = option(False, "An end token is chosen only when the block predicts nothing else.")
    block: int | None = option(None, "Positions that may be unmasked together.", low=1)
    # The function is part of the hash, so that one that is defined again is compiled again.
    rule: tuple[policies.Policy, tuple[float, ...]] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", parse_policy(self.policy))
        super().__post_init__()

    @abc.abstractmethod
    def block_size(self, row: Row) -> int: ...

    @abc.abstractmethod
    def stretch(self, canvas: Canvas, row: Row, cached: Int[Array, ""]) -> Stretch: ...

    @abc.abstractmethod
    def widths(self, row: Row) -> Sequence[int]:
        """Of its passes; the largest holds any stretch."""

    def window(self, row: Row) -> int:
        """Positions from the block's start on that are predicted."""
        return self.block_size(row)

    def inputs(self, canvas: Canvas, rows: Row, model: Model) -> Int[Array, "B S"] | Float[Array, "B S E"]:
        return jnp.where(canvas.tokens == HOLE, rows.masking.token, canvas.tokens)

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

    def start(self, rows: Row) -> Canvas:
        return jax.vmap(Canvas.of)(rows)

    def step(self, state: Canvas, rows: Row, model: Model, cache: Cache) -> Step:
        canvas = jax.vmap(lambda own, row: own.for_next_pass(row, self.block_size(row)))(state, rows)
        stretch = jax.vmap(self.stretch)(canvas, rows, cache.length)
        positions = canvas.block.start[:, None] + jnp.arange(self.window(rows))
        inputs, masked = self.inputs(canvas, rows, model), jax.vmap(Canvas.is_masked)(canvas, positions)
        logits, masked, cache = predict(model, cache, rows, inputs, stretch, self.widths(rows), positions, masked)
        return hand_over(each_row(self.advance, canvas, rows, logits, masked), rows, cache)

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        """One row after its pass."""
        return self.unmask(canvas, row, self.predictions(canvas, row, logits, masked))

    def predictions(
        self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]
    ) -> Predictions:
        positions = canvas.block.start + jnp.arange(len(masked))
        # With new noise in each pass, or a token that was once passed over would be drawn again and again.
        drawing = dataclasses.replace(row, tokens=canvas.tokens, length=canvas.end).with_fresh_noise(canvas.passes)
        tokens = jax.vmap(drawing.sample)(logits, positions)
        order_key = drawing.with_fresh_noise(0).key
        noise = jax.vmap(lambda position: jax.random.gumbel(jax.random.fold_in(order_key, position)))(positions)

        logs = jax.nn.log_softmax(logits)
        log_chances, two_best = logs[jnp.arange(len(tokens)), tokens], jnp.exp(top_k(logs, 2)[0])
        margin, entropy = two_best[:, 0] - two_best[:, 1], -(jnp.exp(logs) * logs.clip(-1e4)).sum(-1)
        scores = {"confidence": log_chances, "margin": margin, "entropy": -entropy, "random": noise}
        return Predictions(
            masked=masked,
            tokens=jnp.where(masked, tokens, canvas.tokens[positions]),
            confidence=jnp.where(masked, jnp.exp(log_chances), 1),
            margin=jnp.where(masked, margin, 1),
            entropy=jnp.where(masked, entropy, 0),
            noise=noise,
            score=scores[self.order or ("entropy" if self.rule[0] is policies.entropy_bound else "confidence")],
            rounds=canvas.block.rounds,
            initial_masks=canvas.block.masks,
            filter=row.resources[TrainedHead(FILTER)] if self.filter_block(row) else None,
        )

    def unmask(self, canvas: Canvas, row: Row, window: Predictions) -> Canvas:
        """What the policy chooses of the block, and at least one mask."""
        seen = window.first(self.block_size(row))
        if self.postpone_end:
            words = seen.masked & ~row.is_end(seen.tokens)
            seen = dataclasses.replace(seen, masked=jnp.where(words.any(), words, seen.masked))
        chosen = self.choose(canvas, seen) & seen.masked
        canvas = canvas.unmask(
            jnp.where(chosen.any(), chosen, seen.best(1) & seen.masked), seen.tokens, seen.confidence
        )
        return canvas._replace(block=canvas.block._replace(rounds=canvas.block.rounds + 1))

    def choose(self, canvas: Canvas, seen: Predictions) -> Bool[Array, " W"]:
        function, arguments = self.rule
        with contracts.blaming(name := f"The policy {function.__name__}"):
            return contracts.checked_array(f"{name}'s result", function(seen, *arguments), jnp.bool_, seen.masked.shape)


def after_cache(canvas: Canvas, cached: Int[Array, ""], labels: Int[Array, " S"]) -> Stretch:
    """The open block, after whatever the cache lacks. So storing a finished block shares a pass with the next."""
    return Stretch(cached, canvas.block.stop, labels, cached, canvas.positions < canvas.block.start)
