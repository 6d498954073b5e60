"""Scores given tokens: by one prefill under a causal model, and a pass for each token under a masked one."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pardec.core.processors import Logits, Processor
from pardec.core.ranking import top_k
from pardec.core.row import Row
from pardec.core.strategy import Chunk
from pardec.errors import UsageError, check_range
from pardec.runtime.settings import Settings
from pardec.strategies.autoregressive import Autoregressive
from pardec.strategies.diffusion import Diffusion
from pardec.text.batching import Request, bucket
from pardec.unmasking.canvas import Canvas

if TYPE_CHECKING:
    from pardec.runtime.language_model import LanguageModel

MOST_TOP_TOKENS = 20


@dataclasses.dataclass(frozen=True)
class Score:
    """Log-probabilities of some tokens under the model itself, without processors, temperature or filters.

    Attributes:
        token_ids: The tokens that were scored.
        logprobs: Each token's log-probability, given the tokens before it.
        top_logprobs: At each token's position, the likeliest token ids with their log-probabilities, best first. The
            dicts are empty unless `top_logprobs` was asked for.
        is_greedy: Whether every token is the likeliest at its position.
    """

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    is_greedy: bool

    @property
    def total(self) -> float:
        """The log-probability of the whole sequence, which is the sum of `logprobs`."""
        return sum(self.logprobs)


class _Scores(NamedTuple):
    logprobs: Float[Array, "*S"]
    top_logprobs: Float[Array, "*S K"]
    top_tokens: Int[Array, "*S K"]

    @classmethod
    def blank(cls, shape: tuple[int, ...], top: int) -> "_Scores":
        return cls(jnp.zeros(shape), jnp.zeros((*shape, top)), jnp.zeros((*shape, top), jnp.int32))

    def with_tokens(self, slots: Int[Array, " T"], tokens: Int[Array, " T"], logits: Float[Array, "T V"]) -> "_Scores":
        normaliser = jax.nn.logsumexp(logits, -1)
        best, best_tokens = top_k(logits, self.top_tokens.shape[1])
        new = _Scores(logits[jnp.arange(len(tokens)), tokens] - normaliser, best - normaliser[:, None], best_tokens)
        return jax.tree.map(lambda old, values: old.at[slots].set(values, mode="drop"), self, new)


@dataclasses.dataclass(frozen=True)
class _ScoringByPrefill(Autoregressive):
    top: int = 1

    def init(self, row: Row) -> _Scores:
        return _Scores.blank(row.tokens.shape, self.top)

    def observe(self, state: _Scores, row: Row, chunk: Chunk) -> _Scores:
        slots = jnp.where(chunk.valid, chunk.positions + 1, len(row.tokens))
        return state.with_tokens(slots, row.tokens[chunk.positions + 1], chunk.logits)


@dataclasses.dataclass(frozen=True)
class _ForcedTokens(Processor):
    left_to_right = False

    tokens: Int[np.ndarray, " S"]

    def apply(self, state: object, logits: Logits, row: Row, position: Int[Array, ""]) -> Logits:
        return jnp.where(jnp.arange(len(logits)) == jnp.asarray(self.tokens)[position], 0.0, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class _ScoringByUnmasking(Diffusion):
    """Writes the forced tokens from left to right, so that each is scored with masks in all later places."""

    top: int = 1

    def start(self, rows: Row) -> Canvas:
        return super().start(rows)._replace(extra=_Scores.blank(rows.tokens.shape, self.top))

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        first = masked.argmax()
        position = canvas.window(len(masked))[first]
        token = row.sample(logits[first], position)
        slot = jnp.where(masked.any(), position, len(row.tokens))
        canvas = canvas._replace(extra=canvas.extra.with_tokens(slot[None], token[None], logits[first, None]))
        return canvas.unmask(masked & (masked.cumsum() == 1), jnp.full(len(masked), token), jnp.ones(len(masked)))


def score(model: "LanguageModel", request: Request, tokens: Sequence[int], top: int = 0) -> Score:
    """Returns the score of `tokens` after the request's own."""
    check_range("top_logprobs", top, 0, min(MOST_TOP_TOKENS, model.vocab_size), whole=True)
    if model.masking.kind == "encoder" or request.later_chunks:
        raise UsageError("Only a continuation can be scored, not an encoder's holes or a sound of several chunks.")
    text = [*request.tokens, *tokens]
    if len(text) > model.context:
        raise UsageError(f"The text has {len(text)} tokens and the model's context is {model.context}. Shorten it.")
    if not tokens:
        return Score([], [], [], True)
    width = min(MOST_TOP_TOKENS, model.vocab_size) if top > 1 else 1  # so that two programs serve every number
    if model.masking.is_causal:
        whole = request._replace(tokens=text, max_new_tokens=1, template=())
        scores = model.begin([whole], 1, _ScoringByPrefill(top=width), Settings()).state
    else:
        forced = np.zeros(bucket(len(text), model.context), np.int32)
        forced[: len(text)] = text
        masked = request._replace(max_new_tokens=len(tokens), template=())
        settings = Settings(processors=[_ForcedTokens(forced)])
        run = model.with_end_tokens(()).begin([masked], 1, _ScoringByUnmasking(top=width), settings)
        run.finish()
        scores = run.state.extra
    logprobs, best, best_tokens = (field[0, len(request.tokens) : len(text)] for field in scores)
    if np.isnan(logprobs).any():
        raise UsageError("The model's logits are not finite. Check its weights, or use --dtype float32.")
    places = zip(best_tokens[:, :top].tolist(), best[:, :top].tolist(), strict=True)
    top_logprobs = [dict(zip(*place, strict=True)) for place in places]
    return Score(list(tokens), logprobs.tolist(), top_logprobs, best_tokens[:, 0].tolist() == list(tokens))


def score_prompt(model: "LanguageModel", request: Request, top: int = 0) -> Score:
    """Returns the score of all of a prompt's tokens but the first."""
    if model.masking.source:
        raise UsageError("This model's prompt goes through an encoder, and has no probability. Score a completion.")
    return score(model, request._replace(tokens=request.tokens[:1]), request.tokens[1:], top)
