import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from pardec.core.options import option
from pardec.core.row import HOLE, Row
from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.models.config import ModelConfig
from pardec.models.heads.stored import StoredHead
from pardec.models.masking import Masking
from pardec.strategies.diffusion import Diffusion
from pardec.strategies.set_block import SetBlock
from pardec.training.features import Example
from pardec.training.objectives.heads import normal
from pardec.training.objectives.objective import Metrics, Networks, Objective, Setup, mean_of_rows, padded
from pardec.unmasking.canvas import Canvas
from pardec.unmasking.policies import filter_logits
from pardec.unmasking.predictions import Predictions
from pardec.unmasking.unmasker import USUAL_BLOCK, Unmasker


class Log(NamedTuple):
    """The oracle's extra state."""

    answer: Int[Array, " S"]
    passes: Float[Array, "S 3W"]  # a row for each: the confidences, which were masks, and which were right


class _Oracle(Unmasker):
    """Unmasks every token that is predicted rightly, or else corrects the best mask. Its template is the answer."""

    def start(self, rows: Row) -> Canvas:
        canvas = super().start(rows)
        prompts = jnp.where(canvas.positions < rows.length[:, None], rows.tokens, HOLE)
        log = Log(answer=rows.tokens, passes=jnp.zeros((*rows.tokens.shape, 3 * self.block_size(rows))))
        return canvas._replace(tokens=prompts, extra=log)

    def unmask(self, canvas: Canvas, row: Row, window: Predictions) -> Canvas:
        log = canvas.extra
        wanted = log.answer[canvas.window(len(window.masked))]
        wanted = jnp.where(wanted == HOLE, row.end_tokens[0], wanted)
        right: Bool[Array, " W"] = (window.tokens == wanted) & window.masked
        passes = log.passes.at[canvas.passes - 1].set(jnp.concatenate([window.confidence, window.masked, right]))
        chosen = jnp.where(right.any(), right, window.best(1) & window.masked)
        return canvas.unmask(chosen, wanted, window.confidence)._replace(extra=log._replace(passes=passes))


@dataclasses.dataclass(frozen=True)
class _DiffusionOracle(_Oracle, Diffusion):
    pass


@dataclasses.dataclass(frozen=True)
class _SetBlockOracle(_Oracle, SetBlock):
    pass


@dataclasses.dataclass(frozen=True)
class Learn2pdObjective(Objective):
    """A small network learns from a block's confidences which predictions are final (arXiv 2509.25188).

    The loss is the binary cross-entropy of filter(confidence)_i against [prediction_i = answer_i], over the masks
    of every pass of an oracle that unmasks the right predictions.
    """

    block: int | None = option(
        None, "The number of positions that the filter sees; none is the model's block, or 32.", low=1
    )
    hidden_width: int = option(32, "The size of the filter's one hidden layer.", low=1)

    def check(self, config: Any) -> None:
        if config.tuning != "frozen":
            raise UsageError("learn2pd trains a filter for a model that stays as it is. Set --config.tuning=frozen.")

    def strategy(self, masking: Masking) -> str:
        return f"{'set_block' if masking.kind == 'set_block' else 'diffusion'}:policy=learned"

    def recorder(self, base: ModelConfig, masking: Masking) -> Strategy:
        oracle = _SetBlockOracle if masking.kind == "set_block" else _DiffusionOracle
        return oracle(block=self._size(masking))

    def new_head(self, setup: Setup) -> StoredHead:
        size = self._size(setup.masking)
        arrays = {
            "first.weight": normal(setup.rng, self.hidden_width, size),
            "second.weight": normal(setup.rng, size, self.hidden_width),
            "first.bias": np.zeros(self.hidden_width),
            "second.bias": np.zeros(size),
        }
        return StoredHead(self.name, {"block": size}, {name: x.astype(np.float32) for name, x in arrays.items()})

    def batch(self, examples: Sequence[Example], lengths: tuple[int, int], rng: np.random.Generator) -> Any:
        return padded([example.features for example in examples], lengths[0])

    def losses(self, networks: Networks, batch: Float[Array, "B L 3W"]) -> tuple[Array, Metrics]:
        confidence, masked, right = jnp.split(batch, 3, -1)
        logits = filter_logits(networks.head, confidence)
        losses = optax.sigmoid_binary_cross_entropy(logits, right)
        hits = (logits > 0) == (right > 0)

        def mean_over_masks(values: Array) -> Array:
            return mean_of_rows(values.reshape(len(batch), -1), masked.reshape(len(batch), -1))

        return mean_over_masks(losses), {"accuracy": mean_over_masks(hits)}

    def _size(self, masking: Masking) -> int:
        return self.block or masking.block or USUAL_BLOCK
