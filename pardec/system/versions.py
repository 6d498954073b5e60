"""The libraries that a stored run came from."""

import contextlib
import importlib.metadata
import platform


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("pardec", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
