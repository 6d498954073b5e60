"""The whole decoding loop as programs for a device that is not at hand, over a model that has shapes but no weights."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pardec.core import loop
from pardec.core.strategy import Strategy
from pardec.drafting.merged import Merged
from pardec.evaluation.untrained import ImaginedMachine, suitable_masking, untrained_heads
from pardec.kernels.mesh import BY_ROW, CACHED_HEADS, local_shape, sharding
from pardec.kernels.xla import Kernels
from pardec.models.config import ModelConfig
from pardec.models.families import read_config
from pardec.models.heads.stored import StoredHead
from pardec.models.network import Network
from pardec.models.transformer import Transformer
from pardec.runtime.drafts import Stored
from pardec.runtime.programs import Engine
from pardec.runtime.registry import STRATEGIES, parse_strategy
from pardec.runtime.resources import required_drafts
from pardec.runtime.settings import Settings
from pardec.text.batching import Request, make_batch

PREFILL_WIDTH = 128
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
ARCHITECTURES = {
    name: dict(zip((*_FIELDS, "vocab_size", "tie_word_embeddings"), sizes, strict=True))
    for name, sizes in {
        "SmolLM2-360M": (960, 2560, 32, 15, 5, 49152, True),
        "SmolLM2-1.7B": (2048, 8192, 24, 32, 32, 49152, True),
        "Llama-3-8B": (4096, 14336, 32, 32, 8, 128256, False),
    }.items()
}


def architecture(name: str, layers: int | None = None) -> ModelConfig:
    config = read_config({"model_type": "llama", "max_position_embeddings": 8192, **ARCHITECTURES[name]})[1]
    return dataclasses.replace(config, layers=config.layers[:layers])


def accelerator_strategies(specs: Sequence[str] = ()) -> list[Strategy]:
    """Returns the named strategies, or else all. One without options gets the defaults of an accelerator."""

    def widened(strategy: Any) -> Any:
        defaults = {
            field.name: field.metadata.get("defaults", (None, None))[1] for field in dataclasses.fields(strategy)
        }
        parts = {"drafters": tuple(map(widened, strategy.drafters))} if isinstance(strategy, Merged) else {}
        return dataclasses.replace(strategy, **parts, **{k: v for k, v in defaults.items() if v is not None})

    return [
        parse_strategy(spec) if ":" in spec else widened(parse_strategy(spec))
        for spec in specs or (*STRATEGIES, "lookup+recycling")
    ]


def trace_loop(
    config: ModelConfig, kernels: Kernels, strategy: Strategy, batch_size: int, capacity: int, settings: Settings
) -> dict[str, jax.stages.Traced]:
    """Returns prefill and decoding, ready to be lowered."""

    def shapes(module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    def described(head: Stored) -> Any:
        if isinstance(head, StoredHead):
            arrays: Any = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in head.arrays.items()}
            head = dataclasses.replace(head, arrays=arrays)
            return head.build(kernels)
        return Network.read(head.config, kernels, shapes, scan_layers=True)

    masking = suitable_masking(strategy, config)
    heads = untrained_heads(required_drafts(strategy), config, masking, shapes)
    built = {name: described(head) for name, head in heads.items()}
    engine = Engine(Network.read(config, kernels, shapes, scan_layers=True), config.vocab_size, built, masking)
    strategy = strategy.planned(ImaginedMachine(engine, batch_size, capacity))
    options: dict[str, Any] = {
        "seed": 0,
        "sampler": settings.sampler(),
        "end_tokens": (),
        "logprobs": settings.logprobs,
    }
    batch = make_batch([Request(0, [0], capacity - 1)], batch_size, capacity, **options)
    begun = engine.trace(loop.start, strategy, batch, vocab_size=config.vocab_size, masking=masking).out_info
    if (mesh := kernels.mesh) is not None:

        def laid(axes: Any) -> Callable[[Any], Any]:
            return lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh, x.shape, axes))

        cache = jax.tree.map(lambda x: laid(CACHED_HEADS if x.ndim == 5 else BY_ROW)(x), begun.cache)
        begun = jax.tree.map(laid(()), begun)._replace(cache=cache, state=jax.tree.map(laid(BY_ROW), begun.state))
    return {
        "prefill": engine.trace(loop.prefill, strategy, begun, donate=True, width=PREFILL_WIDTH),
        "decode": engine.trace(loop.decode, strategy, begun, np.int32(1), np.zeros(batch_size, bool), donate=True),
    }


def cache_shape(config: ModelConfig, kernels: Kernels, batch_size: int, capacity: int) -> tuple[int, ...]:
    """Returns the shape of one device's part of the first layer's cached keys."""
    cache = jax.eval_shape(lambda: Transformer(config, kernels).empty_cache(batch_size, capacity))
    return local_shape(kernels.mesh, cache.layer(0).keys, CACHED_HEADS)[1:]


def copies(program: str, shape: tuple[int, ...]) -> list[str]:
    """Returns a compiled program's instructions that copy an array of that shape, in any order of its axes."""
    found = re.findall(
        r"^\s*(?:ROOT )?(\S+ = \(?\w+\[([\d,]+)\]\S*(?:,[^=]*?\))? (?:copy|copy-start|transpose|all-gather))\(",
        program,
        re.M,
    )
    sizes = ((line, [int(size) for size in dimensions.split(",")]) for line, dimensions in found)
    return [
        line for line, size in sizes if math.prod(size) >= math.prod(shape) and shape[-2] in size and shape[-1] in size
    ]
