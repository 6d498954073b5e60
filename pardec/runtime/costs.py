"""What a pass costs on this machine by its width: measured once, and then kept in the cache folder."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pardec.core.contracts import is_eager
from pardec.core.strategy import Model, Strategy
from pardec.kernels.device import describe_device
from pardec.models.cache import Cache
from pardec.system.folders import cache_folder

FORMAT_VERSION = 1
REPEATS = 5
HOPELESS = 3.0  # times the cost of one position, beyond which wider passes are not measured

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Probe(Strategy):
    guarantee = "exact"
    draft: str | None

    def head_names(self) -> tuple[str, ...]:
        return (self.draft,) if self.draft else ()

    def step(self, *_: Any) -> Any:
        raise TypeError("A probe only names the model to time.")


@dataclasses.dataclass(frozen=True)
class Machine:
    """An engine at one batch size and cache size."""

    engine: Any
    batch_size: int
    capacity: int

    @property
    def heads(self) -> list[str]:
        return list(self.engine.heads)

    @property
    def skips_padding(self) -> bool:
        return hasattr(self.engine.model, "kernels") and self.engine.model.kernels.skips_padding

    @property
    def weight_bytes(self) -> int:
        return sum(weight.size * weight.dtype.itemsize for weight in self.engine.weights)

    def costs(self, widths: Sequence[int], draft: str | None = None) -> list[float]:
        """In plain passes, of the model or a draft with that many positions in each row and a half-filled cache."""
        networks = [self.engine.model, *([self.engine.head(draft.partition(":")[0]).model] if draft else [])]
        about = [*map(_describe, networks), draft, list(widths)]
        setting = FORMAT_VERSION, jax.__version__, describe_device(), self.batch_size, self.capacity, *about
        name = hashlib.sha256(repr(setting).encode()).hexdigest()[:24]
        if name not in self.engine.measured:
            self.engine.measured[name] = self._kept(name, widths, draft)
        return self.engine.measured[name]

    def _kept(self, name: str, widths: Sequence[int], draft: str | None) -> list[float]:
        if jax.process_count() > 1:  # all hosts must take part, and come to one plan
            from jax.experimental.multihost_utils import broadcast_one_to_all

            return np.array(broadcast_one_to_all(np.array(self._measure(widths, draft), np.float32))).tolist()
        if (folder := cache_folder("costs")) is None:
            return self._measure(widths, draft)
        path = folder / f"{name}.json"
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            costs = np.array(json.loads(path.read_bytes())["costs"], float)
            if costs.shape == (len(widths),) and (costs > 0).all():
                return costs.tolist()
        log.info(
            "Measuring the cost of %s by width. This happens once, and is kept in %s.",
            "a draft" if draft else "a pass",
            folder,
        )
        content = {"format_version": FORMAT_VERSION, "widths": list(widths), "costs": self._measure(widths, draft)}
        with contextlib.suppress(OSError):
            (partial := path.with_suffix(f".{os.getpid()}.part")).write_text(json.dumps(content))
            partial.replace(path)
        return content["costs"]  # type: ignore[return-value]

    def _measure(self, widths: Sequence[int], draft: str | None) -> list[float]:
        """Plain passes are timed in between, because a shared machine's speed drifts."""
        with jax.disable_jit(False) if is_eager() else contextlib.nullcontext():
            timer = self._timer()
            samples: list[list[float]] = [[] for _ in widths]
            for _ in range(REPEATS):
                for index, width in enumerate(widths):
                    if index and jax.process_count() == 1 and min(samples[index - 1]) > HOPELESS:
                        break
                    if index % 4 == 0:
                        plain = timer(None, 1, 1)
                    # Where padding is free, one program serves all widths.
                    samples[index].append(timer(draft, width, max(widths) if self.skips_padding else width) / plain)
        costs = [float(np.median(own)) for own in samples if own]
        costs += [costs[-1] * width / widths[len(costs) - 1] for width in widths[len(costs) :]]
        return np.minimum.accumulate(costs[::-1])[::-1].tolist()

    def _timer(self) -> Callable[[str | None, int, int], float]:
        # On a copy, so that a quantized draft that no plan takes is freed again.
        engine, sizes = self.engine.with_weights_of(self.engine.model), (self.batch_size, self.capacity)

        @functools.cache
        def cache_of(probe: _Probe) -> Cache:
            return engine.program(_half_filled, probe, sizes=sizes)(engine.weights_for(probe))

        def seconds(name: str | None, live: int, width: int) -> float:
            arguments = cache_of(probe := _Probe(name)), np.int32(live)
            program, weights = engine.program(_one_pass, probe, *arguments, width=width), engine.weights_for(probe)
            began = time.perf_counter()
            program(weights, *arguments).block_until_ready()
            return time.perf_counter() - began

        return seconds


def _describe(network: Any) -> Any:
    kernels, types = network.kernels, [str(x.dtype) for x in jax.tree.leaves(network)]
    attention = kernels.attention and kernels.attention.name
    return network.config, types, kernels.name, kernels.dtype, attention, kernels.describe()["mesh"]


def _network(model: Model, probe: _Probe) -> Model:
    return probe.given(probe.draft) if probe.draft else model


def _half_filled(model: Model, probe: _Probe, sizes: tuple[int, int]) -> Cache:
    cache = _network(model, probe).empty_cache(*sizes)
    slots = jnp.arange(cache.positions.shape[1], dtype=jnp.int32)
    return dataclasses.replace(cache, positions=cache.positions + slots, length=cache.length + len(slots) // 2)


def _one_pass(model: Model, probe: _Probe, cache: Cache, live: Int[Array, ""], width: int) -> Array:
    network, nodes = _network(model, probe), jnp.arange(width, dtype=jnp.int32)
    valid, positions = jnp.tile(nodes < live, (len(cache.length), 1)), cache.length[:, None] + nodes
    hidden, _ = network(positions % 7, positions, jnp.tri(width, dtype=bool) & valid[..., None], cache)
    return network.logits(hidden, valid)[..., 0]
