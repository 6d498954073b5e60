import jax.numpy as jnp

import pardec


@pardec.policy
def spread_out(seen, probability=0.7):
    """Unmasks the confident masks, but of two neighbours only the better one."""
    score = jnp.pad(jnp.where(seen.masked, seen.confidence, 0), 1)
    return (score[1:-1] >= probability) & (score[1:-1] > score[:-2]) & (score[1:-1] >= score[2:])
