import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.api import Head, HeadDrafter, Row, Tree, beam_tree
from pardec.strategies.options import beam_option, min_score_option, nodes_option


def hydra(head: Head, hidden: Float[Array, "*rows E"], path: Int[Array, "*rows length"]) -> Float[Array, "*rows W"]:
    """Returns logits for the token after `path`, which starts with the root. There is a head for each length."""
    ahead = path.shape[-1] - 1
    embedded = head.norm(None, head.embed(path)).reshape(*path.shape[:-1], -1)
    x = head.linear(f"{ahead}.input", jnp.concatenate([head.norm(None, hidden), embedded], -1))
    for number in range(head.sizes["blocks"]):
        block = f"{ahead}.{number}"
        x += head.linear(f"{block}.down", jax.nn.silu(head.linear(f"{block}.up", head.norm(None, x))))
    return head.linear("output", head.norm(f"{ahead}.norm", x))


@dataclasses.dataclass(frozen=True)
class Hydra(HeadDrafter):
    """Each head also sees the draft tokens before its own (Ankner et al. 2024, arXiv 2402.05109), in a dynamic tree.

    Head k gives q(x_k | h, x_0, ..., x_{k-1}), where x_0 is the root and h the hidden state that predicted it.

    Example:
        >>> model = pardec.load(draft="runs/hydra")
        >>> result = model.generate("What is 12 + 7?", pardec.Hydra(nodes=12))
    """

    head_kind = "hydra"

    nodes: int = nodes_option(accelerator=64)
    min_score: float = min_score_option()
    beam: int = beam_option(4)

    def head_passes(self) -> int:
        return self.head.sizes["heads"]

    def propose(self, state: Float[Array, " E"], row: Row) -> Tree:
        def expand(tokens: Int[Array, " k"], origins: Int[Array, " k"], paths: Array) -> tuple[Array, Array, Array]:
            paths = jnp.column_stack([paths[origins], tokens])
            logits = hydra(self.head, jnp.tile(state, (len(tokens), 1)), paths)
            children, probabilities = self.likeliest(logits, self.beam)
            return children, probabilities, paths

        no_path = jnp.zeros((1, 0), jnp.int32)
        tree = beam_tree(expand, row.root, no_path, depth=self.head.sizes["heads"], beam=self.beam, nodes=self.nodes)
        return tree.keeping(tree.scores >= self.min_score)
