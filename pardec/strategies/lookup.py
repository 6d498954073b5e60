import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.api import Drafter, Resource, Row, State, Tree, merge_trees, option, suffix_matches
from pardec.strategies.corpus import CONTEXT, CorpusFile
from pardec.strategies.options import min_score_option, nodes_option

CORPUS_HELP = "A file of texts, in any form that --prompts reads, to copy from as well, as in REST."


def acceptance_rate(matched: Int[Array, " n"]) -> Float[Array, " n"]:
    """Returns how often a copied token is accepted after a match of that length, as fitted on Spec-Bench."""
    return (matched - 0.5) / (matched + 1.3)


@dataclasses.dataclass(frozen=True)
class Lookup(Drafter):
    """Copies what followed the longest earlier match of the text's end, in prompt, source or output (Saxena 2023).

    A copied token scores (m - 0.5) / (m + 1.3) after a match of m tokens, so a longer match gives a longer copy.

    Example:
        >>> result = model.generate("Say this twice: one, two, three.", pardec.Lookup(nodes=12))
    """

    nodes: int = nodes_option(accelerator=16)
    min_score: float = min_score_option()
    max_match: int = option(12, "Matches longer than this count as equal; the latest wins.", low=1, high=64)
    corpus: str | None = option(None, CORPUS_HELP)
    files: tuple[CorpusFile, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", () if self.corpus is None else (CorpusFile(self.corpus),))
        super().__post_init__()

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return self.files

    def propose(self, state: State, row: Row) -> Tree:
        ends = jnp.arange(len(row.tokens))
        context = row.recent(self.max_match)
        matched = suffix_matches(row.tokens, context) * (ends < row.length - 1)
        end = (matched * len(ends) + ends).argmax()

        ahead = jnp.arange(self.nodes - 1)
        period = jnp.maximum(row.length - 1 - end, 1)  # a copy that reaches the root goes on copying itself
        copied = row.at(end + 1 + ahead % period)
        length = matched[end]
        if len(row.source):
            in_source = suffix_matches(row.source, context)
            following = row.source.at[in_source.argmax() + 1 + ahead].get(mode="fill", fill_value=-1)
            copied = jnp.where(in_source.max() >= length, following, copied)
            length = jnp.maximum(in_source.max(), length)
        tree = Tree.chain(copied, (copied >= 0) & (length > 0), acceptance_rate(length + ahead))
        if self.files:
            copied, length = row.resources[self.files[0]].continuation(row.recent(CONTEXT), len(ahead))
            # A short match means less among many texts than within this one.
            rates = acceptance_rate(jnp.maximum(length + ahead - 1, 1))
            other = Tree.chain(copied, (copied >= 0) & (length > 0), rates)
            tree = merge_trees([tree, other], self.nodes)[0]
        return tree.keeping(tree.scores >= self.min_score)
