"""An adapter that acts only on masks, so that every other token has the base model's own logits.

The mask's id is the first beyond the vocabulary, which no text can hold. A mask has a learnt embedding, as PPD's prompt
tokens do (Chen et al. 2024, arXiv 2405.18628), and LoRA is gated by it (Samragh et al. 2025, arXiv 2507.11851).
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float, Int
from safetensors.numpy import save

from pardec.errors import UsageError
from pardec.kernels.mesh import place
from pardec.kernels.operands import Mask, dense
from pardec.models.cache import Cache
from pardec.models.network import Network
from pardec.models.parameters import list_parameters
from pardec.models.tensors import opened
from pardec.models.transformer import Inputs
from pardec.models.workdir import check_version

FORMAT_VERSION = 1
MASK_ADAPTER = "mask_adapter.safetensors"
EMBEDDING = "mask.embedding"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AdaptedNetwork(Network):
    """A `Network` with an adapter for masks. A pass without any runs the base model's own program.

    Attributes:
        embeddings: A mask's embedding, by the number of other masks that it sees. The last serves for any more.
        factors: LoRA's `a` and `b`, by their paths in the parameters.
        always: Whether every pass has masks, as in training.
    """

    embeddings: Float[Array, "K E"]
    factors: dict[tuple[str, ...], Any]
    always: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(
        self, inputs: Inputs, positions: Int[Array, "B T"], mask: Mask, cache: Cache
    ) -> tuple[Float[Array, "B T E"], Cache]:
        if inputs.ndim == 3:
            return super().__call__(inputs, positions, mask, cache)
        if self.always:
            return self._with_masks(inputs, positions, mask, cache)

        def branch(forward: Any) -> Any:
            hidden, passed = forward(self, inputs, positions, mask, cache)
            return hidden, passed.pending

        has_masks = (inputs == self.vocab_size).any()
        hidden, pending = jax.lax.cond(
            has_masks, lambda: branch(AdaptedNetwork._with_masks), lambda: branch(Network.__call__)
        )
        return hidden, cache.with_pending(pending)

    def _with_masks(self, tokens: Array, positions: Array, mask: Mask, cache: Cache) -> Any:
        is_mask = tokens == self.vocab_size
        seen = (dense(mask) & is_mask[:, None]).sum(2)
        learnt = self.embeddings[(seen - 1).clip(0, len(self.embeddings) - 1)]
        embedded = jnp.where(is_mask[..., None], learnt, self.embed(jnp.where(is_mask, 0, tokens)))

        stacks = self.module.stacks()
        gates = {
            (*path[:-1], "gate"): jnp.broadcast_to(is_mask, (len(stacks[path[0]]), *is_mask.shape))
            for path in self.factors
        }
        params = traverse_util.unflatten_dict(traverse_util.flatten_dict(self.params) | self.factors | gates)
        return self.module.apply({"params": params}, embedded, positions, mask, cache, seen > 0, method="forward")


def tensor_name(module: str, factor: str, layer: int) -> str:
    return f"{layer}.{module}.{factor}"


def adapter_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Returns the file. Masks only draft or approximate, so the factors may as well be half the size."""
    stored = {name: x if name == EMBEDDING else x.astype(jnp.bfloat16) for name, x in arrays.items()}
    return save(stored, {"format_version": str(FORMAT_VERSION)})


def with_adapter(network: Network, path: Path, bits: int | None = None) -> AdaptedNetwork:
    """Reads the file, and puts its arrays on the network's devices. With `bits`, the factors are quantized."""
    kernels = network.kernels
    with opened(path) as file:
        check_version({"format_version": int(file.metadata()["format_version"])}, path, FORMAT_VERSION)
        arrays = file.get_tensors()
        embeddings = arrays.pop(EMBEDDING)
        rank = next((len(values) for name, values in arrays.items() if name.endswith(".a")), 0)
        fits = embeddings.shape[1:] == (network.hidden_size,)
        factors = {}
        for parameter in list_parameters(network.module):
            if not (rank and parameter.is_matrix and parameter.layers):
                continue
            outputs, inputs = parameter.shape
            for factor, shape in (("a", (rank, inputs)), ("b", (outputs, rank))):
                stack = [arrays.pop(tensor_name(parameter.module, factor, layer)) for layer in parameter.layers]
                fits &= stack[0].shape == shape
                packed = kernels.pack_stack(stack.__getitem__, len(stack))
                weight = kernels.quantize(packed, bits, range(len(stack))) if bits else packed
                factors[*parameter.path[:-1], factor] = weight
    if arrays or not fits:
        raise UsageError(f"{path} was trained for another model. Put back the files that were saved with it.")
    return AdaptedNetwork(network.module, network.params, place(kernels.mesh, embeddings, np.float32), factors)
