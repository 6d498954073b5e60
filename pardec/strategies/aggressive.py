import dataclasses

import jax.numpy as jnp

from pardec.api import Drafter, Masking, Row, State, Tree, UsageError, option, suffix_matches
from pardec.strategies.options import nodes_option

ACCEPTANCE_RATE = 0.95  # of each copied token, on text that is mostly copied


@dataclasses.dataclass(frozen=True)
class Aggressive(Drafter):
    """Drafts the source itself, for outputs that mostly copy it (Ge et al. 2022, arXiv 2205.10350).

    The first pass drafts the source from its start. After a mismatch it decodes plainly, until some suffix of the
    output occurs exactly once in the source, and then drafts what follows there.

    Example:
        >>> result = model.generate("Correct the grammar: She go home.", pardec.Aggressive(nodes=32))
    """

    nodes: int = nodes_option(accelerator=128, default=24)
    max_match: int = option(8, "The longest suffix that is looked for.", low=1, high=64)

    def check_model(self, masking: Masking) -> None:
        super().check_model(masking)
        if masking.source == "audio":
            raise UsageError(f"{self.name} copies a source text, and this model hears a sound. Use hybrid or auto.")

    def propose(self, state: State, row: Row) -> Tree:
        source = row.source
        if not len(source):  # a decoder-only model's source is its prompt
            source = jnp.where(jnp.arange(len(row.tokens)) < row.prompt_length, row.tokens, -1)
        written = row.length - row.prompt_length
        suffix = jnp.where(jnp.arange(self.max_match) < written, row.recent(self.max_match), -1)
        matched = suffix_matches(source, suffix)
        start = jnp.where(written == 0, 0, len(source))
        for length in range(1, self.max_match + 1):
            agrees = matched >= length
            start = jnp.where(agrees.sum() == 1, agrees.argmax() + 1, start)
        copied = source.at[start + jnp.arange(self.nodes - 1)].get(mode="fill", fill_value=-1)
        return Tree.chain(copied, copied >= 0, ACCEPTANCE_RATE)
