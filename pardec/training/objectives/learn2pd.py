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
from pardec.unmasking.policies import Predictions, filter_logits
from pardec.unmasking.unmasker import USUAL_BLOCK, Unmasker


class Log(NamedTuple):
    answer: Int[Array, " S"]
    passes: Float[Array, "S 3W"]  # a row for each: the confidences, which were masks, and which were right


class _Oracle(Unmasker):
    """Is given the answer, and unmasks whatever is predicted rightly; where nothing is, the best mask, corrected."""

    def start(self, rows: Row) -> Canvas:
        canvas = super().start(rows)
        log = Log(rows.tokens, jnp.zeros((*rows.tokens.shape, 3 * self.block_size(rows))))
        return canvas._replace(tokens=jnp.where(canvas.positions < rows.length[:, None], rows.tokens, HOLE), notes=log)

    def unmask(self, canvas: Canvas, row: Row, window: Predictions) -> Canvas:
        log = canvas.notes
        wanted = log.answer[canvas.block.start + jnp.arange(len(window.masked))]
        wanted = jnp.where(wanted == HOLE, row.end_tokens[0], wanted)
        right: Bool[Array, " W"] = (window.tokens == wanted) & window.masked
        passes = log.passes.at[canvas.passes - 1].set(jnp.concatenate([window.confidence, window.masked, right]))
        chosen = jnp.where(right.any(), right, window.best(1) & window.masked)
        return canvas.unmask(chosen, wanted, window.confidence)._replace(notes=log._replace(passes=passes))


@dataclasses.dataclass(frozen=True)
class _DiffusionOracle(_Oracle, Diffusion):
    pass


@dataclasses.dataclass(frozen=True)
class _SetBlockOracle(_Oracle, SetBlock):
    pass


@dataclasses.dataclass(frozen=True)
class Learn2pdObjective(Objective):
    """A small network learns from a block's confidences which predictions are final (arXiv 2509.25188)."""

    block: int | None = option(None, "Positions that the filter sees; none is the model's block, or 32.", low=1)
    hidden_width: int = option(32, "Of its one hidden layer.", low=1)

    def check(self, config: Any) -> None:
        if config.tuning != "frozen":
            raise UsageError("learn2pd trains a filter for a model that stays as it is. Set --config.tuning=frozen.")

    def strategy(self, masking: Masking) -> str:
        return f"{'set_block' if masking.kind == 'set_block' else 'diffusion'}:policy=learned"

    def recorder(self, base: ModelConfig, masking: Masking) -> Strategy:
        oracle = _SetBlockOracle if masking.kind == "set_block" else _DiffusionOracle
        return oracle(block=self._size(masking))

    def new_head(self, setup: Setup) -> StoredHead:
        size, width = self._size(setup.masking), self.hidden_width
        arrays = {"first.weight": normal(setup.rng, width, size), "second.weight": normal(setup.rng, size, width)}
        arrays |= {"first.bias": np.zeros(width), "second.bias": np.zeros(size)}
        return StoredHead(self.name, {"block": size}, {name: x.astype(np.float32) for name, x in arrays.items()})

    def batch(self, examples: Sequence[Example], lengths: tuple[int, int], rng: np.random.Generator) -> Any:
        return padded([example.features for example in examples], lengths[0])

    def losses(self, networks: Networks, batch: Float[Array, "B L 3W"]) -> tuple[Array, Metrics]:
        confidence, masked, right = jnp.split(batch, 3, -1)
        logits = filter_logits(networks.head, confidence)
        losses, hits = optax.sigmoid_binary_cross_entropy(logits, right), (logits > 0) == (right > 0)
        loss, accuracy = (mean_of_rows(*(x.reshape(len(batch), -1) for x in (each, masked))) for each in (losses, hits))
        return loss, {"accuracy": accuracy}

    def _size(self, masking: Masking) -> int:
        return self.block or masking.block or USUAL_BLOCK
