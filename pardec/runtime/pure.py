"""Decoding as one pure function of parameters and prompts, for use inside the caller's own program."""

import concurrent.futures
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pardec.core import loop
from pardec.core.contracts import StrategyError, blaming, raise_for
from pardec.core.resources import declared_resources
from pardec.core.row import HOLE
from pardec.core.sampling import Sampler
from pardec.core.strategy import Strategy
from pardec.errors import UsageError, check_range
from pardec.kernels import formats
from pardec.models.cache import chunk_width
from pardec.models.draft import DRAFT_MODEL
from pardec.models.encoders.encoder import Source
from pardec.models.masking import Masking
from pardec.runtime.language_model import LanguageModel, require_model
from pardec.runtime.programs import resources_for
from pardec.runtime.resources import ResourceLoader, required_drafts
from pardec.runtime.runner import MAX_IDLE_STEPS
from pardec.runtime.settings import Settings
from pardec.system.forks import refuse_fork
from pardec.text.tokenizer import Tokenizer
from pardec.unmasking.predictions import MAX_PASSES_PER_TOKEN

TEXT_SETTINGS = (
    *("stop", "raw", "template", "system", "chat_template", "template_kwargs", "fit_context"),
    *("audio", "language", "task", "image", "image_size", "truncate"),
)


class Rollouts(NamedTuple):
    """What `generate` returns: arrays with a row for each prompt.

    Attributes:
        tokens: The new tokens, an end token included, and then -1.
        lengths: The number of new tokens in each row.
        passes: The target's passes after prefill.
        draft_passes: The passes of draft models and heads after prefill.
        finished: Whether the row reached an end token or the limit. It is false where a traced prompt was not valid, or
            the strategy broke its contract; outside `jit`, both raise an error.
        logprobs: With `logprobs=True`, each token's log-probability under the model itself, and then 0.
    """

    tokens: Int[Array, "B N"]
    lengths: Int[Array, " B"]
    passes: Int[Array, " B"]
    draft_passes: Int[Array, " B"]
    finished: Bool[Array, " B"]
    logprobs: Float[Array, "B N"] | None


class _Job(NamedTuple):
    """All that a program is compiled for, besides the shapes and the model's code."""

    strategy: Strategy
    masking: Masking
    tokenizer: Tokenizer
    end_tokens: tuple[int, ...]
    capacity: int
    max_new_tokens: int
    logprobs: bool
    start_token: int | None  # of an encoder-decoder, whose prompts are its sources


def generate(
    model: LanguageModel,
    params: Any,
    tokens: Int[ArrayLike, "B P"],
    lengths: Int[ArrayLike, " B"],
    strategy: Strategy | str | None = "lookup",
    max_new_tokens: int = 16,
    key: Array | None = None,
    *,
    draft_params: Any = None,
    **settings: Any,
) -> Rollouts:
    """Decodes a batch as a pure function, which runs inside the caller's `jax.jit` with new parameters on every call.

    Row i gets the tokens of `model.generate(prompt, index=i, seed=s)` if `key` is `jax.random.key(s)`.

    Args:
        model: A model from `load` or `wrap`. It gives the architecture, the end tokens and the drafts.
        params: A tree like `model.params`. It may be traced, as may `tokens`, `lengths`, `key` and `draft_params`.
        tokens: The prompts, padded on the right with anything. For an encoder-decoder they are the sources.
        lengths: The prompts' lengths, from 1 to P.
        strategy: An instance, or its spelling as in `--strategy`. None picks one for the model and its drafts.
        max_new_tokens: The most tokens to generate, N. It sets a shape, so it cannot be traced.
        key: One random key for sampling, from which each row derives its own. None stands for the setting `seed`.
        draft_params: The draft model's parameters. Without them, `jit` would compile them in as constants.
        **settings: Those of `LanguageModel.generate` that need no text, sound or image.

    Returns:
        The new tokens and their statistics. No gradient flows through them.

    Example:
        >>> table = jnp.roll(jnp.eye(10), 1, axis=1)  # the next token is the last one plus 1
        >>> model = pardec.wrap(lambda params, tokens, *_: params[tokens], table, vocab_size=10, context=64)
        >>> @jax.jit
        ... def rollout(params, tokens, lengths):
        ...     return pardec.generate(model, params, tokens, lengths, "lookup", max_new_tokens=3)
        >>> rollout(model.params, jnp.array([[1, 2], [5, 0]]), jnp.array([2, 1])).tokens.tolist()
        [[3, 4, 5], [6, 7, 8]]
    """
    require_model(model)
    refuse_fork()
    if textual := [name for name in TEXT_SETTINGS if name in settings]:
        raise UsageError(f"pardec.generate works on tokens, so it has no {textual[0]}. Use model.generate for that.")
    if model.masking.kind == "encoder":
        raise UsageError("An encoder fills in a prompt, and cannot continue one. Use model.generate.")
    if model.masking.source == "audio":
        raise UsageError("pardec.generate works on tokens, and this model hears a sound. Use model.generate.")
    check_range("max_new_tokens", max_new_tokens, 1, whole=True)
    checked = Settings.of({"max_new_tokens": max_new_tokens, **settings})
    strategy = model.strategy(strategy, checked)
    tokens, lengths = _checked_prompts(model, tokens, lengths, max_new_tokens)
    key = _checked_key(key, settings)

    capacity = _capacity(_slots(model, tokens.shape[1], max_new_tokens), model.context)
    engine, strategy = _outside_any_trace(lambda: _planned(model, strategy, len(tokens), capacity))
    target = _with_params(engine.model, params, "params")
    drafts = {kind: engine.heads[kind] for kind in required_drafts(strategy)}
    if draft_params is not None:
        if DRAFT_MODEL not in engine.heads:
            raise UsageError("The model has no draft model to take draft_params. Give draft= to load or wrap.")
        drafts[DRAFT_MODEL] = _with_params(engine.heads[DRAFT_MODEL], draft_params, "draft_params")

    start_token = model.request([0], Settings()).tokens[0] if model.masking.is_encoder_decoder else None
    job = _Job(
        strategy=strategy,
        masking=model.masking,
        tokenizer=model.tokenizer,
        end_tokens=model.end_tokens,
        capacity=capacity,
        max_new_tokens=max_new_tokens,
        logprobs=checked.logprobs,
        start_token=start_token,
    )
    seed = np.uint32(checked.seed) if key is None else key
    rollouts, faults = _run(job, target, drafts, tokens, lengths, seed, model.sampler(checked))
    if not isinstance(faults, jax.core.Tracer):
        _raise_for(strategy, rollouts, np.asarray(faults))
    return rollouts


@functools.partial(jax.jit, static_argnums=0)
def _run(job: _Job, *arrays: Any) -> tuple[Rollouts, Int[Array, "B 3"]]:
    """Leaves the layout to the compiler, also on a mesh with explicit axes."""
    arrays = jax.tree.map(_without_gradient, arrays)
    decode = functools.partial(_decode, job)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    explicit = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
    if explicit is None:
        return decode(*arrays)
    with jax.sharding.use_abstract_mesh(explicit):
        return jax.sharding.auto_axes(decode, out_sharding=PartitionSpec())(*arrays)


def _decode(
    job: _Job, target: Any, drafts: Mapping[str, Any], prompts: Array, lengths: Array, seed: Array, sampler: Sampler
) -> tuple[Rollouts, Int[Array, "B 3"]]:
    strategy = job.strategy
    size, width = prompts.shape
    in_prompt = jnp.arange(width) < lengths[:, None]
    is_known = (prompts >= 0) & (prompts < target.vocab_size)
    is_valid = (lengths >= 1) & (lengths <= width) & (is_known | ~in_prompt).all(1)
    lengths = jnp.where(is_valid, lengths, 1)
    prompts = jnp.where(in_prompt, prompts, HOLE)
    prompts = jnp.where(is_valid[:, None], prompts, 0)
    source = None
    if job.start_token is not None:
        source = Source(prompts.clip(0), lengths)
        prompts = jnp.full((size, 1), job.start_token, jnp.int32)
        lengths = jnp.ones_like(lengths)
        width = 1
    batch = loop.Batch(
        tokens=jnp.pad(prompts, ((0, 0), (0, job.capacity - width)), constant_values=HOLE),
        lengths=lengths,
        limits=lengths + job.max_new_tokens * is_valid,
        indices=jnp.arange(size, dtype=jnp.uint32),
        seed=seed,
        sampler=sampler,
        end_tokens=jnp.array(job.end_tokens or [HOLE], jnp.int32),
        logprobs=jnp.zeros((size, job.capacity)) if job.logprobs else None,
        resources=_load_resources(job, target, drafts),
        source=source,
    )

    state = loop.start(target, strategy, batch, target.vocab_size, job.masking)
    if strategy.prefills(job.masking) and width > 1:
        chunk = min(chunk_width(size), width - 1)
        chunks = -(-(lengths.max() - 1) // chunk)
        state = jax.lax.fori_loop(0, chunks, lambda _, state: loop.prefill(target, strategy, state, chunk), state)
    most_steps = MAX_IDLE_STEPS + MAX_PASSES_PER_TOKEN * job.max_new_tokens
    state = loop.decode(target, strategy, state, jnp.int32(most_steps), jnp.zeros(size, bool))
    return _rollouts(state, job.max_new_tokens, is_valid), state.faults


def _load_resources(job: _Job, target: Any, drafts: Mapping[str, Any]) -> Any:
    """Loads them inside the program, so that a quantized copy follows the parameters of each call."""
    loader = ResourceLoader(target, target.vocab_size, drafts, job.tokenizer)
    values = {}
    for resource in declared_resources(job.strategy):
        with blaming(f"{type(resource).__name__}.load"):
            values[resource] = jax.tree.map(jnp.asarray, resource.load(loader))
    return resources_for(target, values)


def _rollouts(state: loop.Loop, count: int, is_valid: Bool[Array, " B"]) -> Rollouts:
    rows = state.rows
    positions = rows.prompt_length[:, None] + jnp.arange(count)
    is_new = positions < rows.length[:, None]

    def new(values: Array, padding: float) -> Array:
        return jnp.where(is_new, jnp.take_along_axis(values, positions, 1, mode="clip"), padding)

    tokens = new(rows.tokens, HOLE)
    is_known = (tokens >= 0) & (tokens < rows.vocab_size)
    return Rollouts(
        tokens=tokens,
        lengths=rows.length - rows.prompt_length,
        passes=state.counters.passes[:, -1],
        draft_passes=state.counters.draft_passes[:, -1],
        finished=rows.done & is_valid & (state.faults[:, 0] == 0) & (is_known | ~is_new).all(1),
        logprobs=None if state.counters.logprobs is None else new(state.counters.logprobs, 0),
    )


def _planned(model: LanguageModel, strategy: Strategy, batch_size: int, capacity: int) -> tuple[Any, Strategy]:
    engine = model.engine
    planned = strategy.planned(engine.machine(engine, batch_size, capacity))
    engine.spare.clear()
    return engine, planned


def _outside_any_trace(function: Any) -> Any:
    """Loading weights and timing passes must really run. JAX keeps its traces and meshes for each thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _slots(model: LanguageModel, width: int, max_new_tokens: int) -> int:
    return max(width, 1 + max_new_tokens) if model.masking.is_encoder_decoder else width + max_new_tokens


def _capacity(length: int, context: int) -> int:
    """Rounds up to what the attention kernels take best."""
    multiple = 32 if jax.default_backend() == "cpu" else 128
    return min(context, length + -length % multiple)


def _without_gradient(x: Array) -> Array:
    return jax.lax.stop_gradient(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _with_params(network: Any, params: Any, name: str) -> Any:
    expected = _shapes(network.params)
    given = _shapes(params)
    for path in {**expected, **given}:
        if expected.get(path) != given.get(path):
            found, wanted = (list(side[path]) if path in side else "missing" for side in (given, expected))
            raise UsageError(
                f"{name}{path} is {found}, and in the model it is {wanted}. "
                "Give a tree with the keys and shapes of model.params."
            )
    return network.with_params(params)


def _shapes(params: Any) -> dict[str, tuple[int, ...]]:
    """Returns each array's shape by its path. A matrix has the same one in any format."""
    leaves = jax.tree.leaves_with_path(params, is_leaf=formats.is_formatted)
    return {
        jax.tree_util.keystr(path): jax.eval_shape(formats.plain, x).shape if formats.is_formatted(x) else np.shape(x)
        for path, x in leaves
    }


def _checked_prompts(model: LanguageModel, tokens: Any, lengths: Any, max_new_tokens: int) -> tuple[Array, Array]:
    tokens = _integers("tokens", tokens)
    lengths = _integers("lengths", lengths)
    if tokens.ndim != 2 or not tokens.size or lengths.shape != tokens.shape[:1]:
        raise UsageError(
            f"tokens has shape {list(tokens.shape)} and lengths {list(lengths.shape)}. "
            "Give prompts of shape [B, P], padded on the right, and their lengths of shape [B]."
        )
    width = tokens.shape[1]
    if _slots(model, width, max_new_tokens) > model.context:
        raise UsageError(
            f"Prompts of up to {width} tokens and {max_new_tokens} new ones exceed the model's context of "
            f"{model.context}. Lower max_new_tokens, or pad the prompts less."
        )
    if not isinstance(lengths, jax.core.Tracer) and not isinstance(tokens, jax.core.Tracer):
        for prompt, length in zip(np.asarray(tokens), np.asarray(lengths).tolist(), strict=True):
            check_range("Each of lengths", length, 1, width, whole=True)
            for token in (prompt[:length].min(), prompt[:length].max()):
                check_range("Each token of a prompt", int(token), 0, model.vocab_size - 1, whole=True)
    return tokens.astype(np.int32), lengths.astype(np.int32)


def _integers(name: str, values: Any) -> Any:
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError:
        raise UsageError(f"The rows of {name} differ in length. Pad them on the right.") from None
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise UsageError(f"{name} must hold integers, not {array.dtype}. Give token ids, or use model.generate.")
    return array


def _checked_key(key: Any, settings: Mapping[str, Any]) -> Array | None:
    if key is None:
        return None
    if "seed" in settings:
        raise UsageError("key and seed are both given. Leave out one.")
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:  # as from jax.random.PRNGKey
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, jax.Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim:
        raise UsageError("key must be one key, such as jax.random.key(0). Each row derives its own from it.")
    return key


def _raise_for(strategy: Strategy, rollouts: Rollouts, faults: np.ndarray) -> None:
    raise_for(faults, strategy.explain_fault)
    if not np.asarray(rollouts.finished).all():
        raise StrategyError(f"{strategy.name} gave too few tokens, or ids that do not exist. Run check_strategy on it.")
