"""A Linen model of your own. It needs no cache, only positions and a mask as arguments."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import pardec


class Gpt(nn.Module):
    @nn.compact
    def __call__(self, tokens, positions, mask):
        x = nn.Embed(32, 64)(tokens) + nn.Embed(128, 64)(positions)
        for _ in range(2):
            x += nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask[:, None])
            x += nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
        return nn.Dense(32)(nn.LayerNorm()(x))


gpt = Gpt()
one_token = jnp.zeros((1, 1), int)
params = jax.jit(gpt.init)(jax.random.key(0), one_token, one_token, jnp.ones((1, 1, 1), bool))
model = pardec.wrap(gpt.apply, params, vocab_size=32, context=128)

if __name__ == "__main__":
    result = model.generate([5, 9, 2], "jacobi+lookup", max_new_tokens=32)
    print(result.token_ids, f"in {result.passes} passes")
