"""What passes and steps cost on this machine: measured once, and then kept in the cache folder."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from pardec.core.contracts import is_eager
from pardec.core.resources import DraftModel, TrainedHead
from pardec.core.strategy import Strategy
from pardec.drafting.step import Drafting
from pardec.kernels.device import describe_device
from pardec.kernels.target import loops_wait
from pardec.models.draft import DRAFT_MODEL
from pardec.models.masking import Masking
from pardec.models.network import Network
from pardec.runtime.recipes import source_digest
from pardec.runtime.registry import head_drafter_of
from pardec.runtime.timers import DraftKey, Timer, pass_timer, step_timer
from pardec.system.folders import cache_folder
from pardec.system.storage import write_whole

FORMAT_VERSION = 1
REPEATS = 7
WIDE = 12  # positions in the second of the two passes that are measured where padding is free
WIDEST = 32  # and in a third, which only a batch needs
EXPERT_WIDTHS = (1, 2, 4, 8, WIDE)
USUAL_CAPACITY = 512
HOPELESS = 3.0  # times the cost of one position, beyond which wider passes are not measured

Subject = DraftKey | Strategy  # a pass of a draft or of the target, or a whole step

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class MeasuredMachine:
    """The `Machine` of an engine, at one batch size and cache size."""

    engine: Any
    batch_size: int
    capacity: int

    @property
    def masking(self) -> Masking:
        return self.engine.masking

    @property
    def has_draft_model(self) -> bool:
        return DRAFT_MODEL in self.engine.heads

    @property
    def head_drafters(self) -> list[Drafting]:
        return [cls() for cls in map(head_drafter_of, self.engine.heads) if cls]

    @property
    def skips_padding(self) -> bool:
        return isinstance(self.engine.model, Network) and self.engine.model.kernels.skips_padding

    @property
    def loops_wait(self) -> bool:
        return loops_wait()

    @property
    def weight_bytes(self) -> int:
        return sum(weight.size * weight.dtype.itemsize for weight in self.engine.decoder_weights)

    def with_rows(self, batch_size: int) -> Self:
        return dataclasses.replace(self, batch_size=batch_size)

    def costs(self, widths: Sequence[int], draft: DraftKey = None) -> list[float]:
        """Where padding is free, only the number of positions counts, so one measurement serves all sizes."""
        if not self.skips_padding:
            return self._measured(widths, draft)
        one_row = dataclasses.replace(self, batch_size=1, capacity=min(USUAL_CAPACITY, self.engine.model.context))
        plain = one_row._cost_of(self.batch_size, None)
        return [one_row._cost_of(self.batch_size * width, draft) / plain for width in widths]

    def _cost_of(self, positions: int, draft: DraftKey) -> float:
        """Each further position brings in experts, fewer and fewer of them, so their curve is no roofline.

        Beyond `WIDE`, arithmetic sets the slope. A pass of `WIDE` positions may hide that behind reading the weights.
        """
        if positions > WIDE:
            wide = self._cost_of(WIDE, draft)
            widest = max(wide, *self._measured((WIDEST,), draft))
            return wide + (widest - wide) * (positions - WIDE) / (WIDEST - WIDE)
        if self.engine.model.config.has_experts and positions < WIDE:
            return float(np.interp(positions, EXPERT_WIDTHS, self._measured(EXPERT_WIDTHS, draft)))
        return _roofline(positions, *self._measured((1, WIDE), draft))

    def step_cost(self, strategy: Strategy) -> float:
        return self._measured((1,), strategy)[0]

    def _measured(self, widths: Sequence[int], subject: Subject) -> list[float]:
        """Every row has that many positions, and a half-filled KV cache."""
        key = self.batch_size, self.capacity, tuple(widths), subject
        if key in self.engine.measured:
            return self.engine.measured[key]
        resources = subject.required_resources() if isinstance(subject, Strategy) else [subject]
        draft_models = [self.engine.heads[DRAFT_MODEL] for each in resources if isinstance(each, DraftModel)]
        descriptions = list(map(_describe, [self.engine.model, *draft_models]))
        heads = [self.engine.heads[each.kind].sizes for each in resources if isinstance(each, TrainedHead)]
        sizes = self.batch_size, self.capacity, list(widths), heads
        setting = FORMAT_VERSION, jax.__version__, source_digest(), describe_device(), descriptions, subject, sizes
        name = hashlib.sha256(repr(setting).encode()).hexdigest()[:24]
        folder = cache_folder("costs", writable=False) if all(descriptions) else None
        self.engine.measured[key] = self._kept(folder and folder / f"{name}.json", widths, subject)
        return self.engine.measured[key]

    def _kept(self, path: Path | None, widths: Sequence[int], subject: Subject) -> list[float]:
        if jax.process_count() > 1:  # all hosts must take part, and come to one plan
            from jax.experimental.multihost_utils import broadcast_one_to_all

            return np.array(broadcast_one_to_all(np.array(self._measure(widths, subject), np.float32))).tolist()
        if path is None:
            return self._measure(widths, subject)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = np.array(json.loads(path.read_bytes())["costs"], float)
            if stored.shape == (len(widths),) and (stored > 0).all():
                return stored.tolist()
        what = "a whole step" if isinstance(subject, Strategy) else f"a {'draft' if subject else 'pass'} by width"
        log.info("Measuring the cost of %s. This happens once, and is kept in %s.", what, path.parent)
        costs = self._measure(widths, subject)
        content = {"format_version": FORMAT_VERSION, "widths": list(widths), "costs": costs}
        with contextlib.suppress(OSError):
            write_whole(path, json.dumps(content).encode())
        return costs

    def _measure(self, widths: Sequence[int], subject: Subject) -> list[float]:
        """Times plain passes in between, because a shared machine's speed drifts."""
        with jax.disable_jit(False) if is_eager() else contextlib.nullcontext():
            time_target = self._timer(None, max(widths))
            time_subject = self._timer(subject, max(widths)) if subject else time_target
            samples: list[list[float]] = [[] for _ in widths]
            for _ in range(REPEATS):
                for index, width in enumerate(widths):
                    if index and jax.process_count() == 1 and min(samples[index - 1]) > HOPELESS:
                        break
                    if index % 4 == 0:
                        plain = time_target(1)
                    samples[index].append(time_subject(width) / plain)
        costs = [float(np.median(own)) for own in samples if own]
        costs += [costs[-1] * width / widths[len(costs) - 1] for width in widths[len(costs) :]]
        return np.minimum.accumulate(costs[::-1])[::-1].clip(0 if subject else 1).tolist()

    def _timer(self, subject: Subject, widest: int) -> Timer:
        # On a copy, so that a quantized draft that no plan takes is freed again.
        engine = self.engine.with_weights_of(self.engine.model)
        engine.spare |= self.engine.spare
        if isinstance(subject, Strategy):
            return step_timer(engine, subject, self.batch_size, self.capacity)
        if subject:
            self.engine.spare[subject] = engine.resource(subject)
        padded_to = max(widest, WIDE) if self.skips_padding else None
        return pass_timer(engine, subject, self.batch_size, self.capacity, padded_to)


def _roofline(positions: int, narrow: float, wide: float) -> float:
    """Returns the cost of a pass from those of 1 and `WIDE` positions, as hypot(memory, positions * arithmetic).

    The bend is what a plan depends on, and on a shared machine its own measurements are mostly noise.
    """
    return math.sqrt(narrow**2 + (wide**2 - narrow**2) * (positions**2 - 1) / (WIDE**2 - 1))


def _describe(network: Any) -> Any:
    """Returns all that decides a network's speed, or None for a user's own model, whose code may change at any time."""
    if not isinstance(network, Network):
        return None
    backend = network.kernels
    arrays = [(str(leaf.dtype), leaf.shape) for leaf in jax.tree.leaves(network)]  # codes of any width are bytes
    attention = backend.attention and backend.attention.name
    return network.config, arrays, backend.name, backend.dtype, attention, backend.describe()["mesh"]
