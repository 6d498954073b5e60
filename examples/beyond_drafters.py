"""A verifier with its own guarantee, and a strategy that calls the model itself."""

import jax
import jax.numpy as jnp

import pardec


class Rejection(pardec.Lookup):
    """Accepts a chain's first draft token with its probability, and else draws from the other tokens."""

    guarantee = "distribution"

    def verify(self, tree, logits, row):
        test_key, bonus_key = jax.random.split(row.with_fresh_noise(row.length).key)
        token = tree.tokens[1]
        p = row.probabilities(logits[0])
        accepted = tree.valid[1] & (jax.random.uniform(test_key) < p[token])
        residual = jnp.where(tree.valid[1], p.at[token].set(0), p)
        after = row.with_token(token).probabilities(logits[1])
        bonus_token = jax.random.categorical(bonus_key, jnp.log(jnp.where(accepted, after, residual)))
        return pardec.Verdict(accepted.astype(int), bonus_token)


class Plain(pardec.Strategy):
    """Decodes one token per pass."""

    guarantee = "exact"

    def step(self, state, rows, model, cache):
        running = ~rows.done[:, None]
        hidden, cache = model(rows.root[:, None], rows.length[:, None] - 1, running[:, :, None], cache)
        tokens = rows.sample(model.logits(hidden)[:, 0], rows.length)
        return pardec.Step(tokens[:, None], jnp.ones_like(tokens), cache.commit(running), state)
