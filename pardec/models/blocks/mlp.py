"""The dense feed-forward part of a block."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Float

from pardec.models.blocks.block import Pass, add_to_residual, post_normed
from pardec.models.blocks.primitives import Linear, Norm, NormConfig


class MLP(nn.Module):
    """A gated MLP, `x + down(activation(gate(y)) * up(y))` with `y = norm(x)`, or one without the gate.

    Attributes:
        intermediate_size: The size of the hidden layer.
        activation: `silu`, `gelu` (its tanh form), `erf_gelu` or `relu`.
        gated: Whether it has a gate.
        use_bias: Whether the projections have a bias.
        norm: The norm of the input, or None.
        output_norm: The norm of what is added to the residual stream, as in Gemma 3.
        post_norm: The norm of the new residual stream, as in BERT.

    Example:
        >>> gpt2_mlp = MLP(intermediate_size=3072, activation="gelu", gated=False, use_bias=True)
    """

    intermediate_size: int
    activation: str = "silu"
    gated: bool = True
    use_bias: bool = False
    norm: NormConfig | None = NormConfig()
    output_norm: NormConfig | None = None
    post_norm: NormConfig | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "B T E"], now: Pass) -> Float[Array, "B T E"]:
        normed = x if self.norm is None else Norm(self.norm, name="mlp_norm")(x, now.kernels)
        names = ("gate", "up") if self.gated else ("up",)
        activated = hidden_layer(normed, now, names, self.intermediate_size, self.activation, self.use_bias)
        down = Linear(x.shape[-1], self.use_bias, name="down")
        norm = None if self.output_norm is None else Norm(self.output_norm, name="mlp_output_norm")
        return post_normed(add_to_residual(x, activated, now, down, norm), now, self.post_norm, "mlp_post_norm")


def hidden_layer(
    x: Float[Array, "B T E"], now: Pass, names: Sequence[str], size: int, activation: str, use_bias: bool = False
) -> Float[Array, "B T size"]:
    """Within a compact module, activates the projection of the first name, and multiplies by any second one."""
    matrices = [Linear(size, use_bias, name=name).matrix(x.shape[-1]) for name in names]
    return now.kernels.linear(x, matrices, now.live, activation=activation)[0]
