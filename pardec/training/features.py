"""Runs the base model over examples once: it writes their answers, and a recorder keeps something of each position."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt16

from pardec.core.row import HOLE, Row
from pardec.core.strategy import USUAL_STRATEGIES, Chunk, Strategy
from pardec.drafting.drafter import Outcome
from pardec.models.encoders.encoder import Source
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.runner import Progress
from pardec.runtime.settings import Settings
from pardec.strategies.autoregressive import Autoregressive
from pardec.text.batching import Request
from pardec.unmasking.unmasker import Unmasker

Bits = UInt16[Array, "S F"]  # of bfloat16, which XLA's CPU code would widen for every write


class Example(NamedTuple):
    """One text to train on.

    Attributes:
        tokens: The prompt and its answers.
        is_answer: Which tokens are to be learnt. A prompt that awaits its answer has none.
        features: What the objective's recorder kept of each position. It is empty if nothing was recorded.
    """

    tokens: Int[np.ndarray, " T"]
    is_answer: Bool[np.ndarray, " T"]
    features: Shaped[np.ndarray, "T F"] = np.zeros((0, 0))

    def split(self) -> tuple[list[int], list[int]]:
        """Returns all that precedes the last answer, and that answer."""
        end = np.flatnonzero(self.is_answer)[-1] + 1
        start = np.flatnonzero(~self.is_answer[:end])[-1] + 1
        return self.tokens[:start].tolist(), self.tokens[start:end].tolist()


class SourcedExample(NamedTuple):
    """An example before it is completed, for a model with an encoder."""

    tokens: Int[np.ndarray, " T"]
    is_answer: Bool[np.ndarray, " T"]
    source: Callable[[], Source | None]  # read only when needed, since all images together would not fit the memory
    source_digest: str


Unprepared = Example | SourcedExample


def source_of(example: Unprepared) -> Source | None:
    return example.source() if isinstance(example, SourcedExample) else None


def join_features(hidden: Array, layer_inputs: Sequence[Array], taps: Sequence[int]) -> Float[Array, "*rows F"]:
    return jnp.concatenate([hidden, *(layer_inputs[layer] for layer in taps)], -1)


@dataclasses.dataclass(frozen=True)
class Tapping(Autoregressive):
    """Decodes plainly, and keeps the final hidden state and the inputs of some layers; zeros for the last token.

    The names of this class and of its fields go into the names of the prepared files.
    """

    taps: tuple[int, ...]
    width: int  # the hidden size

    def init(self, row: Row) -> Bits:
        return jnp.zeros((len(row.tokens), self.width * (1 + len(self.taps))), jnp.uint16)

    def observe(self, state: Bits, row: Row, chunk: Chunk) -> Bits:
        return self._keep(state, chunk, chunk.valid)

    def update(self, state: Bits, row: Row, outcome: Outcome) -> Bits:
        return self._keep(state, outcome, outcome.accepted)

    def blank(self, length: int) -> Float[np.ndarray, "T F"]:
        """Returns zeros in place of an example's features."""
        return np.zeros((length, self.width * (1 + len(self.taps))), jnp.bfloat16)

    def _keep(self, state: Bits, seen: Chunk | Outcome, valid: Bool[Array, " T"]) -> Bits:
        features = join_features(seen.hidden, seen.layer_inputs, self.taps).astype(jnp.bfloat16)
        bits = jax.lax.bitcast_convert_type(features, jnp.uint16)
        return state.at[jnp.where(valid, seen.positions, len(state))].set(bits, mode="drop")


def complete(
    model: LanguageModel,
    examples: Sequence[Any],
    first_index: int,
    size: int,
    settings: Settings,
    recorder: Strategy,
) -> list[Example]:
    """Returns a batch of examples, each with an answer, and with the last array of the recorder's state as features."""
    if isinstance(recorder, Unmasker):
        return _unmask_again(model, examples, first_index, size, settings, recorder)
    assert settings.max_new_tokens is not None
    requests = [
        Request(index, each.tokens[:-1].tolist(), 1, source=source_of(each))
        if each.is_answer.any()
        else Request(index, each.tokens.tolist(), settings.max_new_tokens, source=source_of(each))
        for index, each in enumerate(examples, first_index)
    ]
    run = model.begin(requests, size, recorder, settings)
    progress = run.finish()
    recorded = jax.tree.leaves(run.state)[-1]
    if recorded.dtype == np.uint16:
        recorded = recorded.view(jnp.bfloat16)
    completed = []
    for example, tokens, length, features in zip(examples, progress.tokens, progress.lengths, recorded, strict=False):
        text = tokens[:length]
        is_answer = np.arange(length) >= len(example.tokens)
        if example.is_answer.any():
            text = np.where(example.tokens == HOLE, text, example.tokens)
            is_answer = example.is_answer
        completed.append(Example(text, is_answer, features[:length]))
    return completed


def _unmask_again(
    model: LanguageModel,
    examples: Sequence[Example],
    first_index: int,
    size: int,
    settings: Settings,
    recorder: Unmasker,
) -> list[Example]:
    """Answers at one token a pass where there is no answer. The recorder then decodes with each one in its buffer."""
    prompts = [each.split()[0] if each.is_answer.any() else each.tokens.tolist() for each in examples]
    limits = [min(settings.max_new_tokens or model.context, model.context - len(prompt)) for prompt in prompts]
    requests = [Request(index, *row) for index, row in enumerate(zip(prompts, limits, strict=True), first_index)]
    if examples[0].is_answer.any():
        answers = [each.split()[1][:limit] for each, limit in zip(examples, limits, strict=True)]
    else:
        slow = model.strategy(f"{USUAL_STRATEGIES[model.masking.kind]}:policy=count:1,block={recorder.block}")
        answers = outputs_of(requests, model.begin(requests, size, slow, settings).finish())
    told = [request._replace(template=answer) for request, answer in zip(requests, answers, strict=True)]
    run = model.begin(told, size, recorder, settings)
    run.finish()
    texts = [np.array(prompt + answer, np.int32) for prompt, answer in zip(prompts, answers, strict=True)]
    rows = zip(prompts, texts, jax.tree.leaves(run.state)[-1], strict=False)
    return [Example(text, np.arange(len(text)) >= len(prompt), log[: len(text)]) for prompt, text, log in rows]


def outputs_of(requests: Sequence[Request], progress: Progress) -> list[list[int]]:
    rows = zip(requests, progress.tokens, progress.lengths, strict=False)
    return [tokens[len(request.tokens) : length].tolist() for request, tokens, length in rows]
