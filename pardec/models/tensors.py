"""Reads safetensors files, a tensor at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from pardec.errors import UsageError

WEIGHT_TYPES = ("BF16", "F16", "F32")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Opens a file, and reports a missing tensor or damaged metadata within the block as a `UsageError`."""
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except UsageError:
        raise
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is unreadable or incomplete ({error}). Copy or download it again.") from None


def tensor_names(path: Path) -> list[str]:
    with opened(path) as file:
        return file.keys()


def read_tensor(path: Path, name: str, rows: int | None = None, is_code: bool = False) -> np.ndarray:
    # Opened anew each time: the pages of a file that stayed mapped would double the peak memory.
    with safe_open(path, "numpy") as file:
        if (dtype := file.get_slice(name).get_dtype()) not in (("U8",) if is_code else WEIGHT_TYPES):
            raise UsageError(f"{name} in {path} is {dtype}. Use a checkpoint in bfloat16, float16 or float32.")
        return file.get_tensor(name) if rows is None else file.get_slice(name)[:rows]
