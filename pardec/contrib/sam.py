import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

import pardec
from pardec import Loader, Outcome, Resource, Row, Tree, option
from pardec.contrib._automaton import Automaton
from pardec.contrib.token_recycling import Matrix, TokenRecycling

LONGEST_COPY = 39


@dataclasses.dataclass(frozen=True)
class CorpusAutomaton(pardec.CorpusFile):
    def load(self, loader: Loader) -> Any:
        tokens = jnp.asarray(super().load(loader).tokens)
        empty = Automaton.empty(len(tokens))
        return tokens, jax.lax.fori_loop(0, len(tokens), lambda i, so_far: so_far.extended(tokens[i]), empty)


class SamState(NamedTuple):
    text: Automaton
    in_corpus: tuple[Int[Array, ""], Int[Array, ""]]  # the state and the length of the text's longest match there
    matrix: Matrix


@dataclasses.dataclass(frozen=True)
class Sam(TokenRecycling):
    """SAM decoding: suffix automata find the longest match in text and corpus (Hu et al. 2024, arXiv 2411.10666).

    With a match of l tokens in the text and m in the corpus, it copies what followed the longer one's first occurrence
    if max(l, m - bias) >= threshold. Otherwise `token_recycling` drafts. The authors' code also backs off to a shorter
    match where few tokens follow the longest.
    """

    threshold: int = option(5, "The length of a match from which it copies.", low=1)
    corpus: str | None = option(None, "A file of texts to copy from as well.")
    bias: int = option(5, "By how much a match in the corpus counts as shorter.", low=0)

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return () if self.corpus is None else (CorpusAutomaton(self.corpus),)

    def init(self, row: Row) -> Any:
        nowhere = jnp.int32(0), jnp.int32(0)
        return self._caught_up(SamState(Automaton.empty(len(row.tokens)), nowhere, super().init(row)), row)

    def update(self, state: Any, row: Row, outcome: Outcome) -> Any:
        return self._caught_up(state._replace(matrix=super().update(state.matrix, row, outcome)), row)

    def propose(self, state: Any, row: Row) -> Tree:
        ahead = 1 + jnp.arange(self.nodes - 1)
        earlier = state.text.links[state.text.last]
        matched = state.text.lengths[earlier]
        copied = row.at(state.text.ends[earlier] + ahead)
        for key in self.required_resources():
            tokens, corpus = row.resources[key]
            place, length = state.in_corpus
            copied = jnp.where(length - self.bias > matched, tokens[corpus.ends[place] + ahead], copied)
            matched = jnp.maximum(matched, length - self.bias)
        trees = Tree.chain(copied, ahead <= LONGEST_COPY, chances=0.8), super().propose(state.matrix, row)
        return jax.tree.map(lambda copy, recycled: jnp.where(matched >= self.threshold, copy, recycled), *trees)

    def _caught_up(self, state: SamState, row: Row) -> SamState:
        def read(position: Array, carry: tuple[Automaton, Any]) -> tuple[Automaton, Any]:
            text, in_corpus = carry
            for key in self.required_resources():
                in_corpus = row.resources[key][1].follow(*in_corpus, row.tokens[position])
            return text.extended(row.tokens[position]), in_corpus

        text, in_corpus = jax.lax.fori_loop(state.text.size, row.length, read, (state.text, state.in_corpus))
        return SamState(text, in_corpus, state.matrix)
