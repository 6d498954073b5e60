import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.api import Chunk, Drafter, Loader, Outcome, Resource, Row, Tree, UsageError, best_first_tree, option, top_k
from pardec.strategies.files import FileResource
from pardec.strategies.options import min_score_option, nodes_option
from pardec.strategies.ring import Ring

# A draft blends the NEIGHBOURS predictions whose contexts end most like the present one. Each weighs
# by how many of CONTEXT tokens match, and DOUBT is the weight of all being wrong.
CONTEXT = 3
NEIGHBOURS = 4
WEIGHTS = (0.0, 1.0, 3.0, 9.0)
DOUBT = 2.0
WARM_HELP = "A table that `decode --save_table` wrote, from which each prompt starts."

Context = Int[Array, " CONTEXT"]  # newest token first


class Prediction(NamedTuple):
    context: Context
    tokens: Int[Array, " successors"]
    probabilities: Float[Array, " successors"]


@dataclasses.dataclass(frozen=True)
class TableFile(FileResource):
    description = "table"

    def load(self, loader: Loader) -> Prediction:
        return Prediction(**loader.table(self.path))


@dataclasses.dataclass(frozen=True)
class Recycling(Drafter):
    """Drafts what the model predicted earlier after the nearest contexts of three tokens, in a dynamic tree.

    It takes after Token Recycling (Luo et al. 2024, arXiv 2408.08696), whose own rule is `token_recycling`. A table
    holds the target's top-k predictions at the prompt's tokens and at every verified node, rejected ones too. A draft
    blends the four whose contexts match best: q(x) = sum_i w_i p_i(x) / (2 + sum_i w_i), where w_i is 1, 3 or 9 for
    a match of 1, 2 or 3 tokens. The tree grows best first.

    Example:
        >>> result = model.generate("What is 12 + 7?", pardec.Recycling(nodes=12))
    """

    nodes: int = nodes_option(accelerator=32)
    min_score: float = min_score_option()
    successors: int = option(6, "Tokens kept of each prediction.", low=1, high=32)
    table: int = option(4096, "Predictions remembered.", low=NEIGHBOURS, high=1 << 20)
    warm: str | None = option(None, WARM_HELP)
    files: tuple[TableFile, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", () if self.warm is None else (TableFile(self.warm),))
        super().__post_init__()

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return self.files

    def init(self, row: Row) -> Ring:
        example = self._compress(jnp.zeros(CONTEXT, jnp.int32), jnp.zeros(row.vocab_size))
        if not self.files:
            return Ring.empty(self.table, example)
        saved = row.resources[self.files[0]]
        if (successors := saved.tokens.shape[1]) != len(example.tokens):
            raise UsageError(
                f"{self.warm} was saved with successors={successors}. Use recycling with that, or save it again."
            )
        return Ring.empty(self.table + len(saved.tokens), example).add(saved, jnp.ones(len(saved.tokens), bool))

    def observe(self, state: Ring, row: Row, chunk: Chunk) -> Ring:
        contexts = row.at(chunk.positions[:, None] - jnp.arange(CONTEXT))
        return state.add(self._compress(contexts, chunk.logits), chunk.valid)

    def propose(self, state: Ring, row: Row) -> Tree:
        def expand(context: Context) -> tuple[Int[Array, " k"], Float[Array, " k"], Int[Array, "k CONTEXT"]]:
            tokens, probabilities = _recall(state, context)
            return tokens, probabilities, jnp.column_stack([tokens, jnp.tile(context[:-1], (len(tokens), 1))])

        return best_first_tree(expand, row.recent(CONTEXT), self.nodes, self.min_score)

    def update(self, state: Ring, row: Row, outcome: Outcome) -> Ring:
        tree = outcome.tree
        depths = outcome.positions - outcome.positions[0]
        positions = outcome.positions[:, None] - jnp.arange(CONTEXT)
        steps = depths[:, None] - jnp.arange(CONTEXT)
        contexts = jnp.where(steps > 0, jnp.take_along_axis(tree.paths(), steps - 1, 1), row.at(positions))
        predictions = self._compress(contexts, outcome.logits)
        # The accepted nodes go in last, so that they win among equally good matches.
        return state.add(predictions, tree.valid & ~outcome.accepted).add(predictions, outcome.accepted)

    def _compress(self, context: Int[Array, "*n CONTEXT"], logits: Float[Array, "*n V"]) -> Prediction:
        best, tokens = top_k(logits, min(self.successors, logits.shape[-1]))
        return Prediction(context, tokens, jax.nn.softmax(best))


def _recall(table: Ring, context: Context) -> tuple[Int[Array, " k"], Float[Array, " k"]]:
    """Returns candidates for the next token and their probabilities; of equal candidates, the first holds the sum."""
    matched = jnp.zeros_like(table.stamps)
    for back in reversed(range(CONTEXT)):
        matched = jnp.where(table.entries.context[:, back] == context[back], matched + 1, 0)
    neighbours, matched = table.best(matched, NEIGHBOURS)
    weights = jnp.array(WEIGHTS)[matched]
    tokens = neighbours.tokens.ravel()
    probabilities = (neighbours.probabilities * weights[:, None]).ravel()
    same = tokens[:, None] == tokens
    return tokens, (same * probabilities).sum(1) * ~jnp.tril(same, -1).any(1) / (weights.sum() + DOUBT)
