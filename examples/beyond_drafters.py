"""A verifier with its own guarantee, and a strategy that calls the model itself."""

import jax
import jax.numpy as jnp

import pardec


class Rejection(pardec.Lookup):
    """Keeps a chain's first draft token with its probability, and else draws from the other tokens."""

    guarantee = "distribution"

    def verify(self, tree, logits, row):
        toss, draw = jax.random.split(row.with_fresh_noise(row.length).key)
        token = tree.tokens[1]
        p = row.probabilities(logits[0])
        kept = tree.valid[1] & (jax.random.uniform(toss) < p[token])
        others = jnp.where(tree.valid[1], p.at[token].set(0), p)
        after = row.with_token(token).probabilities(logits[1])
        return pardec.Verdict(kept.astype(int), jax.random.categorical(draw, jnp.log(jnp.where(kept, after, others))))


class Plain(pardec.Strategy):
    """One token per pass, written out."""

    guarantee = "exact"

    def step(self, state, rows, model, cache):
        running = ~rows.done[:, None]
        hidden, cache = model(rows.root[:, None], rows.length[:, None] - 1, running[:, :, None], cache)
        tokens = rows.sample(model.logits(hidden)[:, 0], rows.length)
        return pardec.Step(tokens[:, None], jnp.ones_like(tokens), cache.commit(running), state)
