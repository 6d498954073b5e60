"""Makes a `LanguageModel` of a user's own function and parameters."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pardec.core.contracts import user_line
from pardec.errors import UsageError, check_range, first_line
from pardec.kernels import choose_kernels
from pardec.kernels.mesh import gathered
from pardec.kernels.xla import Kernels
from pardec.models.draft import DRAFT_MODEL
from pardec.models.wrapped.cached import Cached
from pardec.models.wrapped.uncached import Uncached
from pardec.runtime.drafts import as_draft_for
from pardec.runtime.language_model import LanguageModel, require_model
from pardec.text.tokenizer import as_tokenizer

# Shares of the logits' spread. Hidden tokens can cause no rounding error, but another order of a sum can.
LEAK_TOLERANCE = 1e-3
LAYOUT_TOLERANCE = 0.1


def wrap(
    apply: Callable[..., Array],
    params: Any,
    *,
    vocab_size: int,
    context: int,
    end_tokens: Sequence[int] = (),
    tokenizer: Any = None,
    draft: LanguageModel | None = None,
    cached: bool = False,
    name: str = "wrapped model",
    kernels: str = "auto",
    attention: str = "auto",
    dtype: str = "float32",
) -> LanguageModel:
    """Makes a `LanguageModel` of any causal model in JAX. It runs `apply` once, to see that it heeds its arguments.

    Args:
        apply: `apply(params, tokens[B,T], positions[B,T], mask[B,T,T])` returns the logits `[B,T,V]` of the next
            tokens. `mask[b, i, j]` says that token i sees token j. It gets the whole text in every pass.
        params: Any pytree of arrays.
        vocab_size: The size of the vocabulary, V.
        context: The number of positions that the model knows.
        end_tokens: The tokens that end an answer.
        tokenizer: A tokenizer of transformers, its folder, or another model's. Without one, prompts are token ids.
        draft: A smaller model, wrapped or loaded, for the strategies that need a draft model.
        cached: Whether `apply` takes `attend` in place of `mask`, and calls `attend(queries[B,T,H,D], keys[B,T,G,D],
            values[B,T,G,D], scale=None, window=None)` in each attention layer. It then gets only the new tokens.
        name: The model's name in tables and traces.
        kernels: With `cached`, the kernels behind `attend`, as in `load`.
        attention: With `cached`, the attention kernel, as in `load`.
        dtype: With `cached`, the type of the KV cache.

    Returns:
        A model that decodes like a loaded one.

    Example:
        >>> table = jnp.roll(jnp.eye(10), 1, axis=1)
        >>> model = pardec.wrap(lambda table, tokens, positions, mask: table[tokens], table, vocab_size=10, context=64)
        >>> model.generate([5, 6], "jacobi", max_new_tokens=3).token_ids
        [7, 8, 9]
    """
    if not callable(apply):
        raise UsageError(f"apply must be a function of params, tokens, positions and mask, not {apply!r:.60}.")
    check_range("vocab_size", vocab_size, 2, whole=True)
    check_range("context", context, 2, whole=True)
    end_tokens = np.ravel(() if end_tokens is None else end_tokens).tolist()
    for token in end_tokens:
        check_range("Each of end_tokens", token, 0, vocab_size - 1, whole=True)
    tokenizer = as_tokenizer(tokenizer)
    given = None if draft is None else _as_draft(draft, name, tokenizer)
    drafts = {} if given is None else {given.kind: given}

    # A Linen module's bound method, or an object with __call__, need not be hashable as a static argument must.
    def function(*arguments: Any) -> Array:
        return apply(*arguments)

    fields = _as_arrays(params), function, int(vocab_size), int(context)
    backend = choose_kernels(kernels, attention, dtype) if cached else Kernels()
    try:
        network = Cached(*fields, backend).with_layers_found() if cached else Uncached(*fields)
        logits = _probe(network)
    except UsageError:
        raise
    except Exception as error:
        signature = f"apply(params, tokens, positions, {'attend' if cached else 'mask'})"
        raise UsageError(
            f"{signature} failed{user_line(error)}\n{type(error).__name__}: {first_line(error)}\n"
            "It must take those arguments at any batch size and length, under jax.jit."
        ) from error
    _check_probe(logits, cached)
    return LanguageModel(
        lambda: network,
        tokenizer,
        vocab_size=network.vocab_size,
        context=network.context,
        end_tokens=end_tokens,
        name=name,
        draft_names=[draft.name] if draft else [],
        revision=hashlib.sha256(logits.tobytes()).hexdigest()[:12],  # which changes with the code and the weights
        kernels=backend,
        heads=drafts,
    )


@dataclasses.dataclass(frozen=True)
class _GivenDraft:
    """A model that is at hand, in the place of a `StoredModel`."""

    kind: ClassVar[str] = DRAFT_MODEL

    model: LanguageModel

    def build(self, kernels: Kernels) -> Any:
        return self.model.engine.model

    def digest(self) -> str:
        return f"{self.model.name}, {self.model.revision}"


def _as_draft(draft: LanguageModel, name: str, tokenizer: Any) -> Any:
    require_model(draft, "draft")
    if not draft.masking.is_causal:
        raise UsageError(f"The draft {draft.name} is a {draft.masking.kind} model. Give an autoregressive one.")
    if draft.masking.is_encoder_decoder:
        raise UsageError(f"The draft {draft.name} is an encoder-decoder. Give a decoder-only model.")
    if draft.kernels.mesh is not None:
        raise UsageError(f"The draft {draft.name} was loaded on a mesh. Load it without one.")
    return as_draft_for(name, tokenizer, draft.name, draft.tokenizer, _GivenDraft(draft))


def _as_arrays(params: Any) -> Any:
    def as_array(path: Any, leaf: Any) -> Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise UsageError(
                f"params{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. Give a pytree of arrays, such as a "
                "Linen module's variables or nnx.state(module), and let apply close over the rest."
            )
        return jnp.asarray(leaf)

    return jax.tree.map_with_path(as_array, params)


def _probe(network: Any) -> Float[np.ndarray, "3 4 V"]:
    """Returns the logits of four tokens: on their own, and then twice among other tokens that they do not see."""
    text = np.array([1, 0, 3, 2])
    alone = np.arange(4)
    spread = 2 * alone + 1
    slots = np.stack([alone, spread, spread])
    rows = np.arange(3)[:, None]

    tokens = np.stack([np.zeros(8), np.arange(8), np.arange(8) + 1]).astype(np.int32)
    tokens[rows, slots] = text
    positions = np.zeros((3, 8), np.int32)
    positions[rows, slots] = alone
    mask = np.tile(np.eye(8, dtype=bool), (3, 1, 1))
    mask[rows[:, None], slots[:, :, None], slots[:, None]] = np.tri(4, dtype=bool)

    @jax.jit
    def run(network: Any, tokens: Array, positions: Array, mask: Array) -> Array:
        return network(tokens, positions, mask, network.empty_cache(3, 1))[0]

    on_one_device = jax.tree.map(gathered, network)
    return np.asarray(run(on_one_device, tokens % network.vocab_size, positions, mask))[rows, slots]


def _check_probe(logits: Float[np.ndarray, "3 4 V"], cached: bool) -> None:
    """A model that ignores its mask or its positions would decode a tree wrongly, without a sign."""
    if np.isnan(logits).any():
        raise UsageError("apply returned NaN. Check the parameters, and that a true in the mask means visible.")
    alone, spread, among_others = np.where(logits > -1e8, logits, 0)  # a model may forbid some tokens
    spread_of_logits = alone.std(-1).mean()
    if np.abs(spread - among_others).max() > LEAK_TOLERANCE * spread_of_logits:
        remedy = "Let tokens meet only in attend" if cached else "Use mask in place of the model's own causal mask"
        raise UsageError(f"The logits from apply depend on tokens that the mask hides. {remedy}, in every layer.")
    if np.abs(spread - alone).mean() > LAYOUT_TOLERANCE * spread_of_logits:
        raise UsageError(
            "The logits from apply depend on where a token stands in the array, which in a draft tree is not its "
            "position. Use the argument positions in place of arange(T)."
        )
