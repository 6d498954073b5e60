"""A policy that re-masks: unmask boldly, and take back a token that the model has come to doubt.

Tokens that are unmasked in one pass are drawn independently, so they may contradict each other. The next pass sees
them together, and gives a token that does not fit a low probability.
"""

import jax.numpy as jnp

import pardec


@pardec.policy
def remasking(seen, unmask_above=0.5, remask_below=0.1):
    """Unmasks every mask with confidence >= a, and re-masks the least likely known token if its probability < b."""
    unmask = seen.confidence >= unmask_above

    # Of two tokens that contradict each other, both look wrong but only one has to go.
    positions = jnp.arange(len(seen.tokens))
    is_worst = positions == jnp.argmin(seen.known_confidence)
    remask = is_worst & (seen.known_confidence < remask_below)

    # A position that has been re-masked twice keeps its third token.
    return pardec.Edit(unmask=unmask, remask=remask, max_revisions=2)
