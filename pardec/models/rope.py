"""Rotary position frequencies, with the scalings that published checkpoints use."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pardec.errors import UsageError
from pardec.models.config import Rope

Parameters = Mapping[str, Any]
# A scaling gives, per pair, how far its frequency moves to `frequency / factor`, and the magnitude.
Scaling = Callable[[np.ndarray, Parameters], tuple[np.ndarray | float, float]]


def _llama3(frequencies: np.ndarray, p: Parameters) -> tuple[np.ndarray, float]:
    turns = p["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    return 1 - np.clip((turns - p["low_freq_factor"]) / (p["high_freq_factor"] - p["low_freq_factor"]), 0, 1), 1.0


def _yarn(frequencies: np.ndarray, p: Parameters) -> tuple[np.ndarray, float]:
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(p["original_max_position_embeddings"] / (2 * math.pi * times), p["rope_theta"])

    def magnitude(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(p["factor"], 1))

    low, high = pair_that_turns(p.get("beta_fast") or 32), pair_that_turns(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    if p.get("attention_factor") is not None:
        return ramp, p["attention_factor"]
    if p.get("mscale") and p.get("mscale_all_dim"):
        return ramp, magnitude(p["mscale"]) / magnitude(p["mscale_all_dim"])
    return ramp, magnitude()


SCALINGS: dict[str, Scaling] = {"linear": lambda *_: (1.0, 1.0), "llama3": _llama3, "yarn": _yarn}


def read_rope(parameters: Parameters, head_size: int, context: int) -> Rope:
    """From transformers' `rope_parameters`, with `rope_theta` among them."""
    p = {"original_max_position_embeddings": context, **parameters}
    kind = p.get("rope_type", p.get("type", "default"))
    if kind != "default" and kind not in SCALINGS:
        raise UsageError(f"rope_type={kind!r} is not implemented; pardec has {', '.join(SCALINGS)}")
    if p.get("partial_rotary_factor") not in (None, 1):
        raise UsageError(f"partial_rotary_factor={p['partial_rotary_factor']} is not implemented")
    if head_size % 2:
        raise UsageError(f"rotary positions need an even head_dim, not {head_size}")

    # In float32, as the checkpoints were trained.
    frequencies = 1 / np.float32(p["rope_theta"]) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
    magnitude = 1.0
    if kind != "default":
        if p["factor"] is None:
            p["factor"] = context / p["original_max_position_embeddings"]
        stretch, magnitude = SCALINGS[kind](frequencies, p)
        frequencies = frequencies * (1 - stretch) + frequencies / p["factor"] * stretch
    return Rope(tuple(frequencies.tolist()), magnitude)


def rotation(rope: Rope, positions: Int[Array, "B T"]) -> tuple[Float[Array, "B T D/2"], Float[Array, "B T D/2"]]:
    angles = positions[..., None].astype(jnp.float32) * np.array(rope.frequencies, np.float32)
    return jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude
