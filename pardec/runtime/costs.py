"""What a pass costs on this machine by its width: measured once, and then kept in the cache folder."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pardec.core.contracts import is_eager
from pardec.core.model import Model
from pardec.core.resources import NO_RESOURCES, DraftModel, Resource, Resources, SelfDraft
from pardec.drafting.head_drafter import HeadDrafter
from pardec.kernels.device import describe_device
from pardec.models.draft import DRAFT_MODEL
from pardec.models.masking import Masking
from pardec.models.network import Network
from pardec.runtime.recipes import source_digest
from pardec.runtime.registry import head_drafter_of
from pardec.system.folders import cache_folder
from pardec.system.storage import write_whole

FORMAT_VERSION = 1
REPEATS = 7
WIDE = 12  # positions in the second of the two passes that are measured where padding is free
USUAL_CAPACITY = 512
HOPELESS = 3.0  # times the cost of one position, beyond which wider passes are not measured

DraftKey = DraftModel | SelfDraft | None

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
    def head_drafters(self) -> list[HeadDrafter]:
        return [cls() for cls in map(head_drafter_of, self.engine.heads) if cls]

    @property
    def skips_padding(self) -> bool:
        return isinstance(self.engine.model, Network) and self.engine.model.kernels.skips_padding

    @property
    def weight_bytes(self) -> int:
        return sum(weight.size * weight.dtype.itemsize for weight in self.engine.weights)

    def with_rows(self, batch_size: int) -> Self:
        return dataclasses.replace(self, batch_size=batch_size)

    def costs(self, widths: Sequence[int], draft: DraftKey = None) -> list[float]:
        """Where padding is free, only the number of positions counts, so one measurement serves all sizes."""
        if not self.skips_padding:
            return self._measured(widths, draft)
        one_row = dataclasses.replace(self, batch_size=1, capacity=min(USUAL_CAPACITY, self.engine.model.context))
        plain = _roofline(self.batch_size, *one_row._measured((1, WIDE), None))
        narrow, wide = one_row._measured((1, WIDE), draft)
        return [_roofline(self.batch_size * width, narrow, wide) / plain for width in widths]

    def _measured(self, widths: Sequence[int], draft: DraftKey) -> list[float]:
        """Every row has that many positions, and a half-filled KV cache."""
        if (key := (self.batch_size, self.capacity, tuple(widths), draft)) in self.engine.measured:
            return self.engine.measured[key]
        networks = (
            [self.engine.model, self.engine.heads[DRAFT_MODEL]]
            if isinstance(draft, DraftModel)
            else [self.engine.model]
        )
        descriptions = list(map(_describe, networks))
        sizes = self.batch_size, self.capacity, list(widths)
        setting = FORMAT_VERSION, jax.__version__, source_digest(), describe_device(), descriptions, draft, sizes
        name = hashlib.sha256(repr(setting).encode()).hexdigest()[:24]
        folder = cache_folder("costs", writable=False) if all(descriptions) else None
        self.engine.measured[key] = self._kept(folder and folder / f"{name}.json", widths, draft)
        return self.engine.measured[key]

    def _kept(self, path: Path | None, widths: Sequence[int], draft: DraftKey) -> list[float]:
        if jax.process_count() > 1:  # all hosts must take part, and come to one plan
            from jax.experimental.multihost_utils import broadcast_one_to_all

            return np.array(broadcast_one_to_all(np.array(self._measure(widths, draft), np.float32))).tolist()
        if path is None:
            return self._measure(widths, draft)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = np.array(json.loads(path.read_bytes())["costs"], float)
            if stored.shape == (len(widths),) and (stored > 0).all():
                return stored.tolist()
        what = "a draft" if draft else "a pass"
        log.info("Measuring the cost of %s by width. This happens once, and is kept in %s.", what, path.parent)
        costs = self._measure(widths, draft)
        content = {"format_version": FORMAT_VERSION, "widths": list(widths), "costs": costs}
        with contextlib.suppress(OSError):
            write_whole(path, json.dumps(content).encode())
        return costs

    def _measure(self, widths: Sequence[int], draft: DraftKey) -> list[float]:
        """Times plain passes in between, because a shared machine's speed drifts."""
        with jax.disable_jit(False) if is_eager() else contextlib.nullcontext():
            timer = self._timer()
            samples: list[list[float]] = [[] for _ in widths]
            for _ in range(REPEATS):
                for index, width in enumerate(widths):
                    if index and jax.process_count() == 1 and min(samples[index - 1]) > HOPELESS:
                        break
                    if index % 4 == 0:
                        plain = timer(None, 1)
                    samples[index].append(timer(draft, width) / plain)
        costs = [float(np.median(own)) for own in samples if own]
        costs += [costs[-1] * width / widths[len(costs) - 1] for width in widths[len(costs) :]]
        return np.minimum.accumulate(costs[::-1])[::-1].clip(0 if draft else 1).tolist()

    def _timer(self) -> Callable[[DraftKey, int], float]:
        # On a copy, so that a quantized draft that no plan takes is freed again.
        engine = self.engine.with_weights_of(self.engine.model)

        @functools.cache
        def cache_of(timed: _Timed) -> Any:
            program = engine.program(_half_filled, timed, NO_RESOURCES, sizes=(self.batch_size, self.capacity))
            return program(engine.weights_for(timed), NO_RESOURCES)

        def seconds(draft: DraftKey, live: int) -> float:
            timed = _Timed(draft)
            width = WIDE if self.skips_padding else live  # where padding is free, one program serves all
            arguments = NO_RESOURCES, cache_of(timed), np.int32(live)
            program = engine.program(_one_pass, timed, *arguments, width=width)
            weights = engine.weights_for(timed)
            if draft:
                self.engine.spare[draft] = engine.resource(draft)
            began = time.perf_counter()
            program(weights, *arguments).block_until_ready()
            return time.perf_counter() - began

        return seconds


def _roofline(positions: int, narrow: float, wide: float) -> float:
    """Returns the cost of a pass from those of 1 and `WIDE` positions, as hypot(memory, positions * arithmetic).

    The bend is what a plan depends on, and on a shared machine its own measurements are mostly noise.
    """
    return math.sqrt(narrow**2 + (wide**2 - narrow**2) * (positions**2 - 1) / (WIDE**2 - 1))


@dataclasses.dataclass(frozen=True)
class _Timed:
    """The model whose pass is timed: a draft, or the target."""

    draft: DraftKey

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (self.draft,) if self.draft else ()

    def network(self, target: Model, resources: Resources) -> Any:
        return resources[self.draft] if self.draft else target


def _half_filled(model: Model, timed: _Timed, resources: Resources, sizes: tuple[int, int]) -> Any:
    cache = timed.network(model, resources).empty_cache(*sizes)
    slots = jnp.arange(cache.positions.shape[1], dtype=jnp.int32)
    return dataclasses.replace(cache, positions=cache.positions + slots, length=cache.length + len(slots) // 2)


def _one_pass(model: Model, timed: _Timed, resources: Resources, cache: Any, live: Int[Array, ""], width: int) -> Array:
    network = timed.network(model, resources)
    nodes = jnp.arange(width, dtype=jnp.int32)
    valid = jnp.tile(nodes < live, (len(cache.length), 1))
    positions = cache.length[:, None] + nodes
    hidden, _ = network(positions % 7, positions, jnp.tri(width, dtype=bool) & valid[..., None], cache)
    return network.logits(hidden, valid)[..., 0]


def _describe(network: Any) -> Any:
    """Returns all that decides a network's speed, or None for a user's own model, whose code may change at any time."""
    if not isinstance(network, Network):
        return None
    backend = network.kernels
    types = [str(leaf.dtype) for leaf in jax.tree.leaves(network)]
    attention = backend.attention and backend.attention.name
    return network.config, types, backend.name, backend.dtype, attention, backend.describe()["mesh"]
