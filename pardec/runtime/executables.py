"""Keeps whole executables on disk, so that a later process neither traces nor lowers them.

JAX's own cache finds an executable by its lowered program, and to make that takes most of a warm start.
"""

import contextlib
import copyreg
import hashlib
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout

from pardec.runtime.recipes import NotReproducible, recipe_digest
from pardec.system.folders import compilation_cache, executables_folder, no_compilation_cache, warn_of_full_cache
from pardec.system.storage import write_whole

DIGEST_BYTES = 32

# JAX 0.12.2 compares this singleton by identity. With a copy of it, a loaded program's results would have other types
# than the same arrays have in a program that is traced later.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


def kept(recipe: Any, arguments: tuple[Any, ...], lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
    """Returns the executable of a program, which is compiled only if no earlier process has kept it.

    Args:
        recipe: All that the program follows from, besides pardec's code and the form of the arguments.
        arguments: The arguments that it will be called with.
        lower: Makes the program.
    """
    leaves, structure = jax.tree.flatten((arguments, {}))
    try:
        name = recipe_digest((recipe, structure, [str(jax.typeof(leaf)) for leaf in leaves]))
        folder = executables_folder()
    except NotReproducible:
        folder = None
    if folder and (compiled := _read(folder / name, structure)):
        return compiled
    lowered = lower()
    with no_compilation_cache() if folder else compilation_cache():
        compiled = lowered.compile()
    if folder:
        _write(folder / name, compiled)
    return compiled


def _read(path: Path, in_tree: Any) -> jax.stages.Compiled | None:
    """The folder is the user's own, and holds machine code in any case. A file that is not whole counts as missing."""
    with contextlib.suppress(OSError):
        file = io.BytesIO(path.read_bytes())
        if file.read(DIGEST_BYTES) == hashlib.sha256(content := file.read()).digest():
            executable, out_tree = pickle.loads(content)
            devices = jax.local_devices()[:1]
            return serialize_executable.deserialize_and_load(executable, in_tree, out_tree, execution_devices=devices)
    return None


def _write(path: Path, compiled: jax.stages.Compiled) -> None:
    try:
        executable, _, out_tree = serialize_executable.serialize(compiled)
        content = pickle.dumps((executable, out_tree))
        write_whole(path, hashlib.sha256(content).digest() + content)
    except NotImplementedError:  # for a program whose constants JAX passes as arguments
        pass
    except OSError as error:
        warn_of_full_cache(path.parent, error.strerror)
