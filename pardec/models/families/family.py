"""What a family is, and the reading of Llama's config, from which most others differ little."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pardec.errors import UsageError
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.block import Block
from pardec.models.blocks.mlp import MLP
from pardec.models.blocks.primitives import NormConfig
from pardec.models.config import ModelConfig
from pardec.models.masking import Kind
from pardec.models.rope import read_rope, stretched_context

Fields = Mapping[str, Any]


class Stored(NamedTuple):
    """A module's name in the checkpoint, where `{}` is the layer, and how its tensors lie there."""

    name: str
    transposed: bool = False
    part: tuple[int, int] = (0, 1)  # which of how many equal shares of the outputs
    of_experts: str | None = None  # gate, up or down, if the module holds all of a layer's experts
    interleaved: bool = False  # whether those shares take the outputs in turns
    otherwise: str | None = None  # its name in the checkpoints that lack the first


class Read(Protocol):
    """Returns a checkpoint's tensor by its name, or the default if it has none."""

    def __call__(self, name: str, default: np.ndarray | None = None) -> np.ndarray: ...


Derive = Callable[[Read, Fields], np.ndarray]


def renamed(name: str) -> Derive:
    return lambda read, _: read(name)


@dataclasses.dataclass(frozen=True)
class Family:
    """Says how a model type's `config.json` reads, and where its checkpoints keep each weight."""

    read: Callable[[Fields], ModelConfig]
    modules: Mapping[str, Stored]  # in the order of the forward pass
    defaults: Fields  # what transformers assumes for a field that the file leaves out
    prefixes: tuple[str, ...] = ("model.", "")  # which one stands before the names depends on how it was saved
    kind: Kind = "autoregressive"
    shifted: bool = False  # see Masking
    aligned_block: int | None = None  # the block size of a model whose blocks are aligned; see Masking
    end_of_turn: str | None = None  # an end token that the published configs leave out
    trained_context: int | None = None  # where the published configs claim more than their authors do
    tokenizer_class: str | None = None  # of transformers, in place of the checkpoint's own code
    implements: tuple[str, ...] = ()  # fields that are refused for the other families
    derived: Mapping[str, Derive] = dataclasses.field(default_factory=dict)  # MODULE.TENSOR, if not stored as it is


ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu"),
    "gelu": "erf_gelu",
    "relu": "relu",
}
FULL = "full_attention"
SLIDING = "sliding_attention"


def activation(f: Fields, field: str) -> str:
    if f[field] not in ACTIVATIONS:
        raise UsageError(f"{field}={f[field]!r} is not implemented; pardec has {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[f[field]]


def rope_parameters_of(f: Fields, layer_type: str) -> Fields:
    given = f.get("rope_scaling") or f.get("rope_parameters") or {}
    return {"rope_theta": f["rope_theta"], **(given.get(layer_type) or given)}


def layer_kinds(f: Fields, usual: Sequence[str], known: Container[str]) -> Sequence[str]:
    """Returns the type of each layer, which is the usual one unless the fields have `layer_types`."""
    kinds = f.get("layer_types") or usual
    if len(kinds) != len(usual):
        raise UsageError(f"layer_types has {len(kinds)} entries, but num_hidden_layers is {len(usual)}")
    for kind in kinds:
        if kind not in known:
            raise UsageError(f"layer_types has {kind!r}, which is not implemented")
    return kinds


def rotary_model(
    f: Fields,
    slides: Callable[[int], bool] = lambda _: False,
    rope_parameters: Callable[[Fields, str], Fields] = rope_parameters_of,
    *,
    mixer_class: type[Attention] = Attention,
    norm: NormConfig | None = None,
    attention: Fields | None = None,
    mlp: Fields | None = None,
    **differences: Any,
) -> ModelConfig:
    """Reads Llama's architecture, or one that differs from it as the other arguments say.

    Args:
        f: The fields of `config.json`.
        slides: Says which layers have a sliding window, unless the fields have `layer_types`.
        rope_parameters: Gives the RoPE parameters of a type of layer.
        mixer_class: The kind of attention.
        norm: The kind of all norms.
        attention: The attributes of `Attention` that differ.
        mlp: The attributes of `MLP` that differ.
        **differences: The attributes of `ModelConfig` that differ.

    Returns:
        The architecture.
    """
    heads = f["num_attention_heads"]
    depth = f["num_hidden_layers"]
    context = f["max_position_embeddings"]
    head_size = f.get("head_dim") or f["hidden_size"] // heads
    norm = norm or NormConfig(epsilon=f["rms_norm_eps"])
    shared = {name: f[name] for name in ("partial_rotary_factor", "original_max_position_embeddings") if name in f}

    @functools.cache
    def block(kind: str) -> Block:
        mixer = mixer_class(
            num_heads=heads,
            num_kv_heads=f.get("num_key_value_heads") or heads,
            head_size=head_size,
            rope=read_rope({**rope_parameters(f, kind), **shared}, head_size, context),
            window=f["sliding_window"] if kind == SLIDING else None,
            norm=norm,
            qkv_bias=f["attention_bias"],
            output_bias=f["attention_bias"],
        )
        return Block(mixer.clone(**attention or {}), MLP(f["intermediate_size"], norm=norm, **mlp or {}))

    kinds = layer_kinds(f, [SLIDING if slides(index) else FULL for index in range(depth)], (FULL, SLIDING))
    return ModelConfig(
        vocab_size=f["vocab_size"],
        context=max(stretched_context({**rope_parameters(f, kind), **shared}, context) for kind in set(kinds)),
        hidden_size=f["hidden_size"],
        layers=tuple(map(block, kinds)),
        norm=norm,
        tied_embeddings=f["tie_word_embeddings"],
        **differences,
    )
