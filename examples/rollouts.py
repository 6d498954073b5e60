"""REINFORCE with speculative rollouts. One compiled step samples with the latest parameters, and updates them."""

import jax
import jax.numpy as jnp
import optax
from linen_model import gpt, model

import pardec

BATCH_SIZE = 16
NEW_TOKENS = 12
optimizer = optax.adam(3e-3)


def loss(params, text, advantages):
    """Each row of `text` is a prompt of one token, and its rollout."""
    positions = jnp.broadcast_to(jnp.arange(NEW_TOKENS), (BATCH_SIZE, NEW_TOKENS))
    logits = gpt.apply(params, text[:, :-1], positions, positions[:, :, None] >= positions[:, None])
    return (advantages * optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:])).mean()


@jax.jit
def train_step(params, optimizer_state, key):
    prompts = jnp.zeros((BATCH_SIZE, 1), int)
    lengths = jnp.ones(BATCH_SIZE, int)
    out = pardec.generate(model, params, prompts, lengths, "lookup", NEW_TOKENS, key, temperature=1.0)

    rewards = out.tokens == 7  # the task is to write sevens
    gradients = jax.grad(loss)(params, jnp.hstack([prompts, out.tokens]), rewards - rewards.mean())
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state, rewards.mean(), out.lengths.sum() / out.passes.sum()


if __name__ == "__main__":
    params = model.params
    optimizer_state = optimizer.init(params)
    for step in range(12):
        params, optimizer_state, reward, tokens_per_pass = train_step(params, optimizer_state, jax.random.key(step))
        print(f"step {step}: reward {reward:.2f}, {tokens_per_pass:.2f} tokens per pass")
