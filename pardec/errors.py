"""The one error that pardec raises for a user's mistake, and helpers that word it."""

import contextlib
import difflib
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

LARGEST_COUNT = 2**31 - 1  # programs count in int32
OUT_OF_MEMORY_SIGNS = ("RESOURCE_EXHAUSTED", "Out of memory", "bad_alloc", "Cannot allocate memory")
MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95"
OUT_OF_MEMORY = (
    "Out of memory. Lower --batch_size or --max_new_tokens, or use a smaller model or draft tree. "
    f"JAX takes only three quarters of a GPU, unless you set {MEMORY_FRACTION}."
)


class UsageError(ValueError):
    """The error for bad input. Its message names the cause and the remedy; commands print it without a traceback."""


class OutOfMemory(UsageError, MemoryError):
    """Stands in for XLA's error, which lists its buffers over many lines."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Returns the error for a name that is not among `known`, with the nearest ones."""
    return UsageError(f"Unknown {kind} {name!r}. {suggestions(name, known)}")


def suggestions(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = [name] if name in names else difflib.get_close_matches(name.lower(), names, n=2)
    hint = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
    return f"{hint}Choices: {', '.join(names) or 'none'}."


def check_range(
    name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False, above: bool = False
) -> None:
    """Refuses all but a finite number from `low` (or, with `above`, beyond it) to `high`."""
    if whole and high == math.inf and isinstance(value, numbers.Integral) and int(value) > LARGEST_COUNT:
        high = LARGEST_COUNT
    if isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool):
        number = float(value) if abs(value) < 1e300 else math.inf  # type: ignore[operator]
        if math.isfinite(number) and (low < number if above else low <= number) and number <= high:
            return
    limits = [f"{'above' if above else 'at least'} {low}"] * (low > -math.inf) + [f"at most {high}"] * (high < math.inf)
    wanted = f"{'whole ' if whole else ''}number {' and '.join(limits)}".strip()
    raise UsageError(f"{name} must be a {wanted}, not {value!r}.")


def require_shapes(**arrays: tuple[Any, tuple[int, ...]]) -> None:
    """Checks each array against its shape, since the C++ kernels trust the shapes that they are given."""
    for name, (array, shape) in arrays.items():
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(array.shape)}.")


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, which is all that a short message quotes."""
    return str(error).strip().partition("\n")[0]


def differences(stored: Any, given: Any, name: str = "", ignored: str = "") -> Iterator[str]:
    """Yields in words how two settings differ, which is why a run cannot resume."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in (key for key in {**stored, **given} if key != ignored):
            yield from differences(stored.get(key), given.get(key), key)
    elif stored != given:
        old, new = ("absent" if value is None else value for value in (stored, given))
        yield f"{name} was {old} and is now {new}"


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in OUT_OF_MEMORY_SIGNS)


@contextlib.contextmanager
def plain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or not is_out_of_memory(error):
            raise
        raise OutOfMemory(OUT_OF_MEMORY) from None
