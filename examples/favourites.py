"""A new drafter: remember the model's top-k successors of each token, and draft those."""

from dataclasses import dataclass

import jax.numpy as jnp

import pardec


@dataclass(frozen=True)
class Favourites(pardec.Drafter):
    """Drafts the tokens that the model ranked highest after the last time it saw each token."""

    depth: int = pardec.option(3, "Length of the chain of first choices.", low=1, high=32)
    choices: int = pardec.option(3, "Draft tokens for the very next token.", low=1, high=8)

    def init(self, row):
        return jnp.full((row.vocab_size, self.choices), -1)  # -1 is no token, and is never verified

    def observe(self, table, row, chunk):
        return self.learn(table, chunk.tokens, chunk.logits, chunk.valid)

    def propose(self, table, row):
        tokens = [row.root]
        parents = [0]
        for node in range(self.depth):  # each first choice hangs from the one before
            tokens.append(jnp.where(tokens[node] >= 0, table[tokens[node], 0], -1))
            parents.append(node)
        for choice in range(1, self.choices):  # the other choices hang from the root
            tokens.append(table[row.root, choice])
            parents.append(0)
        tokens = jnp.stack(tokens)
        return pardec.Tree(tokens, jnp.array(parents), valid=tokens >= 0, scores=jnp.full(len(tokens), 0.15))

    def update(self, table, row, outcome):
        return self.learn(table, outcome.tree.tokens, outcome.logits, outcome.accepted)

    def learn(self, table, tokens, logits, wanted):
        _, successors = pardec.top_k(logits, self.choices)
        return table.at[jnp.where(wanted, tokens, len(table))].set(successors, mode="drop")
