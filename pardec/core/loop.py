"""The decoding loop as three pure functions: `start`, `prefill` and `decode`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt

from pardec.core import contracts
from pardec.core.conditioning import condition, source_tokens
from pardec.core.model import Cache, Model
from pardec.core.recording import Recorder
from pardec.core.resources import NO_RESOURCES, Resources
from pardec.core.row import Row
from pardec.core.sampling import Sampler
from pardec.core.strategy import Chunk, State, Step, Strategy
from pardec.models.encoders.encoder import Source
from pardec.models.masking import Masking


class Batch(NamedTuple):
    """Prompts in a buffer that also has room for their outputs. A row whose limit is its length is padding."""

    tokens: Int[Array, "B S"]
    lengths: Int[Array, " B"]
    limits: Int[Array, " B"]
    indices: UInt[Array, " B"]  # each prompt's place in the input
    seed: Array  # a number, or a key
    sampler: Sampler
    end_tokens: Int[Array, " ends"]
    logprobs: Float[Array, "B S"] | None  # a buffer for them, if they are wanted
    resources: Resources = NO_RESOURCES
    source: Source | None = None  # for the model's encoder


class Counters(NamedTuple):
    """The counters as they stood at each token, so that they can be rewound to it. Later slots hold the latest."""

    passes: Int[Array, "B S"]
    positions: Int[Array, "B S"]  # that the target was run on
    draft_passes: Int[Array, "B S"]
    logprobs: Float[Array, "B S"] | None
    unmasked_in: Int[Array, "B S"] | None  # see Step


class Loop(NamedTuple):
    """All that is carried from one step to the next."""

    rows: Row
    cache: Any
    state: State
    counters: Counters
    faults: Int[Array, "B 3"]  # see Step


def start(model: Model, strategy: Strategy, batch: Batch, vocab_size: int, masking: Masking) -> Loop:
    """Sets up the rows, an empty KV cache and the strategy's state, and runs any encoder."""
    size, capacity = batch.tokens.shape
    is_key = jnp.issubdtype(batch.seed.dtype, jax.dtypes.prng_key)
    key = batch.seed if is_key else jax.random.key(batch.seed)
    tokens = batch.tokens
    cache = model.empty_cache(size, capacity)
    if batch.source is not None:
        tokens, cache = condition(model, batch.source, tokens, batch.lengths, cache)
    rows = Row(
        tokens=tokens,
        length=batch.lengths,
        prompt_length=batch.lengths,
        limit=batch.limits,
        end_tokens=jnp.tile(batch.end_tokens, (size, 1)),
        done=batch.lengths >= batch.limits,
        key=jax.vmap(jax.random.fold_in, (None, 0))(key, batch.indices),
        sampler=jax.tree.map(lambda setting: jnp.broadcast_to(setting, (size, *jnp.shape(setting))), batch.sampler),
        processor_states=(),
        source=source_tokens(batch.source, size, capacity) if masking.source == "text" else tokens[:, :0],
        encoder_input=batch.source,
        resources=batch.resources,
        vocab_size=vocab_size,
        hidden_size=model.hidden_size,
        num_layers=model.num_layers,
        masking=masking,
    ).with_processors_started()
    with contracts.blaming(method := f"{strategy.name}.start"):
        state = contracts.checked_state(method, strategy.start(rows), first=True)
    zeros = jnp.zeros_like(batch.tokens)
    unmasked_in = None if masking.kind == "autoregressive" else zeros
    counters = Counters(zeros, zeros, zeros, batch.logprobs, unmasked_in)
    rows = dataclasses.replace(rows, encoder_input=None)  # so that no later program depends on its size
    return Loop(rows, cache, state, counters, jnp.zeros((size, 3), jnp.int32))


def prefill(model: Model, strategy: Strategy, loop: Loop, width: int) -> Loop:
    """Runs the next `width` tokens of each prompt. The last token stays out: it is the first pass's root."""
    positions = loop.cache.length[:, None] + jnp.arange(width, dtype=jnp.int32)
    valid = (positions < loop.rows.length[:, None] - 1) & ~loop.rows.done[:, None]
    positions = jnp.where(valid, positions, 0)
    tokens = jnp.take_along_axis(loop.rows.tokens, positions, 1)
    hidden, cache = model(tokens, positions, jnp.tri(width, dtype=bool) & valid[:, :, None], loop.cache)
    chunk = Chunk(tokens, positions, valid, hidden, model.logits(hidden, valid), cache.layer_inputs)
    with contracts.blaming(method := f"{strategy.name}.read"):
        state = contracts.checked_state(method, strategy.read(loop.state, loop.rows, chunk), loop.state)
    return loop._replace(cache=cache.commit(valid), state=state)


def decode(model: Model, strategy: Strategy, loop: Loop, steps: Int[Array, ""], halted: Bool[Array, " B"]) -> Loop:
    """Takes up to `steps` steps, until every row is done."""

    def unfinished(carry: tuple[Loop, Array]) -> Array:
        loop, taken = carry
        return (taken < steps) & ~loop.rows.done.all() & ~loop.faults[:, 0].any()

    def advance(carry: tuple[Loop, Array]) -> tuple[Loop, Array]:
        loop, taken = carry
        return take_step(model, strategy, loop)[0], taken + 1

    return jax.lax.while_loop(unfinished, advance, (halt(loop, halted), jnp.int32(0)))[0]


def halt(loop: Loop, halted: Bool[Array, " B"]) -> Loop:
    """Ends the rows in which the host found a stop string."""
    return loop._replace(rows=dataclasses.replace(loop.rows, done=loop.rows.done | halted))


def take_step(model: Model, strategy: Strategy, loop: Loop) -> tuple[Loop, Recorder]:
    """Runs the strategy once, and takes its tokens up to the first end token or the limit."""
    rows = loop.rows
    method = f"{strategy.name}.step"
    recorder = Recorder(model, method, len(rows.done))
    with contracts.blaming(method):
        step = _checked(method, strategy.step(loop.state, rows, recorder, loop.cache), loop)
    recorder.node_scores = step.node_scores

    offered = jnp.arange(step.tokens.shape[1]) < jnp.minimum(step.counts, rows.limit - rows.length)[:, None]
    offered &= ~rows.done[:, None]
    ends = offered & rows.is_end(step.tokens)
    taken = offered & (ends.cumsum(1) - ends == 0)
    grown = rows.append(step.tokens, taken.sum(1, jnp.int32))
    grown = dataclasses.replace(grown, done=rows.done | ends.any(1) | (grown.length >= rows.limit))

    faults = loop.faults if step.faults is None else jnp.where(rows.done[:, None], 0, step.faults)
    if step.faults is None and step.logprobs is not None:
        faults = contracts.with_finite_logits(faults, ~(jnp.isnan(step.logprobs) & taken).any(1))
    counters = _record(loop.counters, rows, recorder.positions_run(), step)
    return Loop(grown, step.cache, step.state, counters, faults), recorder


def _record(counters: Counters, rows: Row, positions_run: Int[Array, "calls B"], step: Step) -> Counters:
    offsets = jnp.arange(rows.tokens.shape[1]) - rows.length[:, None]
    is_open = (offsets >= 0) & ~rows.done[:, None]

    def counted(old: Array, more: Int[Array, " B"] | None) -> Array:
        return old if more is None else old + is_open * more[:, None]

    def noted(old: Array | None, new: Array | None) -> Array | None:
        if old is None or new is None:
            return old
        return jnp.where(is_open, jnp.take_along_axis(new, offsets, 1, mode="clip"), old)

    return Counters(
        passes=counted(counters.passes, (positions_run > 0).sum(0, jnp.int32)),
        positions=counted(counters.positions, positions_run.sum(0)),
        draft_passes=counted(counters.draft_passes, step.draft_passes),
        logprobs=noted(counters.logprobs, step.logprobs),
        unmasked_in=noted(counters.unmasked_in, step.unmasked_in),
    )


def _checked(method: str, step: Step, loop: Loop) -> Step:
    contracts.checked_type(method, step, Step)
    size = len(loop.rows.done)
    if not isinstance(step.cache, Cache) or step.cache.pending is not None:
        raise contracts.StrategyError(f"{method} must return the cache as `cache.commit(keep)` leaves it.")
    if loop.counters.logprobs is not None and step.logprobs is None:
        raise contracts.StrategyError(f"{method} returns no logprobs. Add them to its Step, or do not ask for them.")
    tokens = contracts.checked_array(f"{method}: the tokens", step.tokens, jnp.int32, (size, "tokens"))
    forms = {
        "counts": (jnp.int32, (size,)),
        "logprobs": (jnp.float32, tokens.shape),
        "faults": (jnp.int32, (size, 3)),
        "unmasked_in": (jnp.int32, tokens.shape),
        "draft_passes": (jnp.int32, (size,)),
    }
    arrays: dict[str, Any] = {}
    for name, form in forms.items():
        value = getattr(step, name)
        if value is not None or name == "counts":
            arrays[name] = contracts.checked_array(f"{method}: the {name}", value, *form)
    return step._replace(tokens=tokens, state=contracts.checked_state(method, step.state, loop.state), **arrays)
