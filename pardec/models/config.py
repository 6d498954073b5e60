"""The architecture of a transformer. A family translates its `config.json` into this."""

import dataclasses
import math

import jax.numpy as jnp
from jaxtyping import Array

from pardec.errors import UsageError, check_range
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.block import Block, Mixer
from pardec.models.blocks.cross_attention import RelativeBias
from pardec.models.blocks.experts import Experts
from pardec.models.blocks.primitives import NormConfig
from pardec.models.encoders.encoder import Encoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The blocks of a transformer, and what comes before and after them.

    Attributes:
        vocab_size: The number of tokens.
        context: The most positions in a sequence.
        hidden_size: The size of the residual stream.
        layers: A tuple with a block for each layer. Each gets its own parameters, even if the same block is repeated.
        norm: The kind of the final norm, and of any other outside the layers.
        embedding_scale: A factor on the embeddings.
        embedding_norm: Whether a norm follows the embedding.
        learned_positions: Whether a position embedding is added, as in GPT-2.
        tied_embeddings: Whether the LM head is the embedding table.
        head_activation: If given, a dense layer with this activation and a norm precede the LM head, as in BERT.
        head_dense_bias: Whether that dense layer has a bias.
        head_bias: Whether the LM head has one.
        logit_cap: If given, the logits are `logit_cap * tanh(logits / logit_cap)`.
        per_layer_size: The size of the embedding that each layer gets for itself, as in Gemma 4, or 0.
        final_norm: Whether a norm follows the last layer. Blocks with a `post_norm` need none.
        position_bias: What attention adds to its scores by distance, as in T5.
        encoder: What reads a source text, a sound or images, once for each row.
        logit_scale: A factor on the LM head's results, before any cap.

    Example:
        >>> block = Block(Attention(num_heads=4, num_kv_heads=2, head_size=16, rope=Rope.of(16)), MLP(128))
        >>> config = ModelConfig(vocab_size=256, context=512, hidden_size=64, layers=(block,) * 6)
        >>> len(config.layers), config.kv_heads
        (6, 2)
    """

    vocab_size: int
    context: int
    hidden_size: int
    layers: tuple[Block, ...]
    norm: NormConfig = dataclasses.field(default_factory=NormConfig)
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    learned_positions: bool = False
    tied_embeddings: bool = False
    head_activation: str | None = None
    head_dense_bias: bool = False
    head_bias: bool = False
    logit_cap: float | None = None
    per_layer_size: int = 0
    final_norm: bool = True
    position_bias: RelativeBias | None = None
    encoder: Encoder | None = None
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.layers, tuple) or not all(isinstance(layer, Block) for layer in self.layers):
            raise UsageError("layers must be a tuple with a Block for each layer, such as (block,) * 12")
        if not self.layers:
            raise UsageError("the model has no layers; give it at least one")
        for name in ("vocab_size", "context", "hidden_size"):
            check_range(name, getattr(self, name), 1, whole=True)
        if not all(isinstance(layer.mixer, Mixer) for layer in self.layers):
            raise UsageError("a Block takes a Mixer first, such as Attention, and then its feed-forward part")

    def capped(self, logits: Array) -> Array:
        """Returns the LM head's results as logits."""
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        return logits if self.logit_cap is None else self.logit_cap * jnp.tanh(logits / self.logit_cap)

    @property
    def width(self) -> int:
        """The same as `hidden_size`."""
        return self.hidden_size

    @property
    def attentions(self) -> list[Attention]:
        """The mixers that are attention, in the order of their layers."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def has_experts(self) -> bool:
        """Whether any feed-forward part is a mixture of experts, or holds one as `experts`."""
        parts = (layer.feed_forward for layer in self.layers)
        return any(isinstance(getattr(part, "experts", part), Experts) for part in parts)

    @property
    def kv_heads(self) -> int:
        """The number of key-value heads; if layers differ, the most parts into which all of them can be split."""
        return math.gcd(*(mixer.num_kv_heads for mixer in self.attentions))
