"""Linear layers and norms that run on pardec's kernels. Parameters are named and laid out as in checkpoints."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.kernels.formats import Weight, is_formatted
from pardec.kernels.operands import LowRank, Matrix
from pardec.kernels.xla import Kernels


class Linear(nn.Module):
    """An affine map whose `weight`, of shape [outputs, inputs], may be packed or quantized.

    If the parameters also hold `a` and `b`, then `b @ a` is added to the weight (LoRA, arXiv 2106.09685): for
    all tokens, or for those that a `gate` among them marks.

    Attributes:
        outputs: The size of the last axis of the result.
        use_bias: Whether a `bias` is added.

    Example:
        >>> live = jnp.ones((1, 3), bool)
        >>> y, variables = Linear(5).init_with_output(jax.random.key(0), jnp.ones((1, 3, 8)), Kernels(), live)
        >>> y.shape, variables["params"]["weight"].shape
        ((1, 3, 5), (5, 8))
    """

    outputs: int
    use_bias: bool = False

    def __call__(
        self,
        x: Float[Array, "B T inputs"],
        kernels: Kernels,
        live: Bool[Array, "B T"],
        residual: Float[Array, "B T outputs"] | None = None,
    ) -> Float[Array, "B T outputs"]:
        """Returns `x @ weight.T + bias + residual`, and zeros for the tokens that are not `live`."""
        return kernels.linear(x, [self.matrix(x.shape[-1])], live, residual)[0]

    @nn.compact
    def matrix(self, inputs: int) -> Matrix:
        """Returns the parameters as an operand of `Kernels.linear`, which multiplies by several in one call."""
        weight: Weight = self.get_variable("params", "weight")
        if not is_formatted(weight):  # Flax would compare a format's own arrays with the plain shape
            initializer = nn.initializers.lecun_normal(in_axis=1, out_axis=0)
            weight = self.param("weight", initializer, (self.outputs, inputs))
        bias = self.param("bias", nn.initializers.zeros, (self.outputs,)) if self.use_bias else None
        low_rank = None
        if self.has_variable("params", "a"):
            low_rank = LowRank(*(self.get_variable("params", name) for name in ("a", "b", "gate")))
        return Matrix(weight, bias, self.outputs, low_rank)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormConfig:
    """The form of an RMSNorm or a LayerNorm. The default is Llama's RMSNorm.

    Attributes:
        epsilon: What is added to the variance.
        offset: What is added to the stored scale. Gemma 3 adds 1.
        center: Whether the mean is subtracted, as in LayerNorm.
        use_bias: Whether a bias is added.
        use_scale: Whether it has a learnt scale.

    Example:
        >>> gpt2_norm = NormConfig(epsilon=1e-5, center=True, use_bias=True)
    """

    epsilon: float = 1e-6
    offset: float = 0.0
    center: bool = False
    use_bias: bool = False
    use_scale: bool = True


class Norm(nn.Module):
    """RMSNorm or LayerNorm over the last axis, with a learnt scale named `weight`.

    Attributes:
        config: Which norm it is.

    Example:
        >>> y, _ = Norm().init_with_output(jax.random.key(0), jnp.array([2.0, -2.0]), Kernels())
        >>> y.round(3).tolist()
        [1.0, -1.0]
    """

    config: NormConfig = NormConfig()

    @nn.compact
    def __call__(self, x: Float[Array, "*rows E"], kernels: Kernels) -> Float[Array, "*rows E"]:
        config = self.config

        def neutral(_: object = None) -> Array:
            return jnp.full(x.shape[-1], 1 - config.offset, jnp.float32)

        scale = self.param("weight", neutral) if config.use_scale else neutral()
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:]) if config.use_bias else None
        return kernels.normalize(x, scale, bias, epsilon=config.epsilon, offset=config.offset, center=config.center)
