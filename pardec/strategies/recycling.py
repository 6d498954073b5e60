import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.engine.drafting import Drafter, Outcome
from pardec.engine.options import MAX_NODES, option
from pardec.engine.row import Row
from pardec.engine.strategy import Chunk
from pardec.engine.tree import Tree
from pardec.strategies.ring import Ring

CONTEXT = 3
WEIGHTS = (0.3, 0.2, 0.25)


class Prediction(NamedTuple):
    context: Int[Array, " CONTEXT"]  # the last tokens before it, newest first
    tokens: Int[Array, " successors"]
    probabilities: Float[Array, " successors"]


@dataclasses.dataclass(frozen=True)
class Recycling(Drafter):
    """Guesses from what the model predicted earlier after the same tokens (Luo et al. 2024, arXiv 2408.08696)."""

    name = "recycling"

    nodes: int = option(8, "Positions in a pass at most.", accelerator=32, low=1, high=MAX_NODES)
    min_score: float = option(0.06, "Guesses less likely than this are not fed.", accelerator=0.0, high=1)
    successors: int = option(6, "Tokens kept of each prediction.", low=1, high=32)
    table: int = option(4096, "Predictions remembered.", low=1, high=1 << 20)

    def init(self, row: Row) -> Ring:
        return Ring.empty(self.table, self._compress(jnp.zeros(CONTEXT, jnp.int32), jnp.zeros(row.vocab_size)))

    def observe(self, state: Ring, row: Row, chunk: Chunk) -> Ring:
        contexts = row.at(chunk.positions[:, None] - jnp.arange(CONTEXT))
        return state.add(self._compress(contexts, chunk.logits), chunk.valid)

    def propose(self, state: Ring, row: Row) -> Tree:
        def grow(node, carry):
            tree, contexts, tokens, scores = carry
            successors, chances = self._recall(state, contexts[node - 1])
            tokens, scores = (
                tokens.at[node - 1].set(successors),
                scores.at[node - 1].set(tree.scores[node - 1] * chances),
            )
            parent, rank = jnp.divmod(scores.argmax(), scores.shape[1])
            token, score = tokens[parent, rank], scores[parent, rank]
            new = Tree(token, parent, score > self.min_score, score)
            tree = jax.tree.map(lambda field, value: field.at[node].set(value), tree, new)
            contexts = contexts.at[node].set(jnp.insert(contexts[parent, :-1], 0, token))
            return tree, contexts, tokens, scores.at[parent, rank].set(0)

        contexts = jnp.tile(row.at(row.length - 1 - jnp.arange(CONTEXT)), (self.nodes, 1))
        shape = (self.nodes, CONTEXT * state.entries.tokens.shape[1])
        start = (
            Tree.chain(jnp.zeros(self.nodes - 1, jnp.int32)),
            contexts,
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(shape),
        )
        return jax.lax.fori_loop(1, self.nodes, grow, start)[0]

    def update(self, state: Ring, row: Row, outcome: Outcome) -> Ring:
        tree = outcome.tree
        contexts, nodes = [], jnp.arange(len(tree.tokens))
        for back in range(CONTEXT):
            position = outcome.positions - back
            contexts.append(jnp.where(position >= outcome.positions[0], tree.tokens[nodes], row.at(position)))
            nodes = tree.parents[nodes]
        predictions = self._compress(jnp.stack(contexts, 1), outcome.logits)
        return state.add(predictions, tree.valid & ~outcome.accepted).add(predictions, outcome.accepted)

    def _compress(self, context, logits) -> Prediction:
        best, tokens = jax.lax.top_k(logits, min(self.successors, logits.shape[-1]))
        return Prediction(context, tokens, jnp.exp(best - jax.nn.logsumexp(logits, -1, keepdims=True)))

    def _recall(self, table: Ring, context):
        agrees = (table.entries.context == context).cumprod(1).astype(bool)
        found, exists = jax.vmap(table.newest, 1)(agrees)
        tokens = found.tokens.ravel()
        chances = (found.probabilities * (exists * jnp.array(WEIGHTS))[:, None]).ravel()
        same = tokens[:, None] == tokens
        return tokens, jnp.where(same.argmax(1) == jnp.arange(len(tokens)), (same * chances).sum(1), 0)
