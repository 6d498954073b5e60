"""Holds a strategy's code to its side of the interface, and reports a breach in the strategy's own terms."""

import contextlib
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pardec.errors import UsageError, first_line

KINDS = {
    jnp.int32: ("integers", jnp.integer),
    jnp.bool_: ("booleans", jnp.bool_),
    jnp.float32: ("floats", jnp.floating),
}
LIBRARIES = (str(Path(__file__).parents[1]), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
NOWHERE = ":"
PLUGIN_PREFIX = "pardec_plugin_"  # of the name of a plugin's module
LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
NOT_FINITE = -(2**31)  # as the first number of a fault: the logits behind a token were NaN or infinite


class StrategyError(UsageError):
    """A fault in a strategy's code."""


def is_eager() -> bool:
    """Returns whether strategies run uncompiled on concrete values, as under `jax.disable_jit()`."""
    return jax.config.values["jax_disable_jit"]


def each_row(function: Callable[..., Any], *batches: Any) -> Any:
    """Maps a function over rows: by `vmap`, or uncompiled by a plain loop, in which `print` sees one row's values."""
    if not is_eager():
        return jax.vmap(function)(*batches)
    size = len(jax.tree.leaves(batches)[0])
    results = [function(*jax.tree.map(lambda batch, row=row: batch[row], batches)) for row in range(size)]
    return jax.tree.map(lambda *rows: jnp.stack(rows), *results)


@contextlib.contextmanager
def blaming(method: str) -> Iterator[None]:
    """Names the user's line that failed, in place of a traceback through JAX.

    An error that passed through no line of the user's is pardec's own, and stays as it is. So does any error in an
    uncompiled run, for the debugger.
    """
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if is_eager() or user_line(error) == NOWHERE:
            raise
        reason = first_line(error)
        remedy = "To debug it, run uncompiled: --eager, or `with jax.disable_jit():`."
        if isinstance(error, jax.errors.JAXTypeError):
            reason = "a value was used in Python (an if, a loop, a size or NumPy) before it is known"
            remedy = "Compiled code needs jnp.where, jax.lax control flow and fixed sizes."
        raise StrategyError(f"{method} failed{user_line(error)}\n{type(error).__name__}: {reason}\n{remedy}") from error


def user_line(error: BaseException) -> str:
    """Says where in the user's own code an error arose."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        in_library = frame.filename.startswith((*LIBRARIES, "<frozen")) or LIBRARY_FOLDERS.intersection(file.parts)
        if not in_library:
            return f" at {file.name}, line {frame.lineno}: {frame.line}"
    return NOWHERE


def checked_array(name: str, value: Any, dtype: Any, shape: tuple[int | str, ...]) -> Array:
    """Returns `value` as an array of `dtype`. A named axis may have any size."""
    words, kind = KINDS[dtype]
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise StrategyError(f"{name} must be an array of {words}, not {type(value).__name__}.") from None
    if not jnp.issubdtype(array.dtype, kind):
        raise StrategyError(
            f"{name} must hold {words}, not {array.dtype}. Convert it with .astype({dtype.__name__!r})."
        )
    sizes = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(isinstance(wanted, int) and wanted != size for wanted, size in sizes):
        raise StrategyError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(array.shape)}.")
    return array.astype(dtype)


def checked_type(method: str, value: Any, expected: type, hint: str = "") -> None:
    if not isinstance(value, expected):
        found = "an array" if isinstance(value, jax.Array) else type(value).__name__
        raise StrategyError(f"{method} must return a {expected.__name__}, not {found}.{hint}")


def checked_state(method: str, state: Any, before: Any = None, first: bool = False) -> Any:
    """Returns the state as arrays. Unless it is the `first`, it must keep the form that it had `before`."""

    def as_array(path: Any, leaf: Any) -> Array:
        try:
            array = jnp.asarray(leaf)
        except (TypeError, ValueError):
            name = f"state{jax.tree_util.keystr(path)}"
            raise StrategyError(
                f"{method}: {name} is a {type(leaf).__name__}. Use arrays, in tuples or dicts."
            ) from None
        return array.astype(array.dtype) if getattr(array, "weak_type", False) else array

    state = jax.tree.map_with_path(as_array, state)
    if first:
        return state
    structures: list[Any] = [jax.tree.structure(state), jax.tree.structure(before)]
    if structures[0] != structures[1]:
        found, wanted = (str(structure).removeprefix("PyTreeDef")[1:-1] for structure in structures)
        raise StrategyError(f"{method} must return the state in the form it came in, {wanted}, not {found}.")
    for (path, new), old in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(before), strict=True):
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise StrategyError(
                f"{method} changed state{jax.tree_util.keystr(path)} from {old.dtype}{list(old.shape)} to "
                f"{new.dtype}{list(new.shape)}. Keep the shapes and types that the state started with."
            )
    return state


def with_finite_logits(faults: Array, is_finite: Array) -> Array:
    """Returns each row's fault, or NOT_FINITE, which comes first since it explains any other."""
    return faults.at[:, 0].set(jnp.where(is_finite, faults[:, 0], NOT_FINITE))


def raise_for(faults: Any, explain: Callable[..., str]) -> None:
    """Raises the error for the first row that has a fault."""
    for fault in faults.tolist():
        if fault[0] == NOT_FINITE:
            raise UsageError(
                "The model gave non-finite logits (NaN or infinity). Look for such values in its weights, "
                "or if it overflows, use --dtype float32."
            )
        if fault[0]:
            raise StrategyError(explain(*fault))
