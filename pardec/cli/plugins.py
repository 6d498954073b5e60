"""Registers the strategies, processors and objectives that a user's file defines."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from pardec.core.contracts import PLUGIN_PREFIX, user_line
from pardec.core.processors import Processor
from pardec.core.strategy import Strategy
from pardec.drafting.verifier import VERIFIERS
from pardec.errors import UsageError
from pardec.evaluation.bench.scorers import SCORERS
from pardec.runtime.processors import PROCESSORS
from pardec.runtime.registry import register
from pardec.unmasking.policies import POLICIES


def load_plugins(files: Iterable[str]) -> list[str]:
    """Returns the names of their strategies."""
    return [cls.name for file in files for cls in load_plugin(file)]


def load_plugin(file: str | os.PathLike[str]) -> list[type[Strategy]]:
    """Runs the file as a module, which may import its neighbours. Classes whose names start with _ stay private."""
    path = Path(os.path.expanduser(file))
    if not os.path.isfile(path):
        raise UsageError(f"The plugin {path} is not a file. Name a Python file that defines a Drafter.")
    loader = SourceFileLoader(PLUGIN_PREFIX + path.stem, str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[loader.name] = module
    sys.path.append(str(path.resolve().parent))
    rules = {**POLICIES}, {**VERIFIERS}, {**SCORERS}
    try:
        loader.exec_module(module)
    except Exception as error:
        hint = " Decorate it with @dataclass(frozen=True)." if "non-frozen" in str(error) else ""
        raise UsageError(f"The plugin {path} failed{user_line(error)}\n{type(error).__name__}: {error}{hint}") from None

    strategies = _defined(module, Strategy)
    objectives = []
    # A plugin with an objective has imported this module, which decoding should not wait for.
    if "pardec.training.objectives.objective" in sys.modules:
        from pardec.training.objectives.objective import Objective
        from pardec.training.objectives.registry import register_objective

        objectives = list(map(register_objective, _defined(module, Objective)))
    processors = _defined(module, Processor)
    PROCESSORS.update({cls.name: cls for cls in processors})
    if not (strategies or objectives or processors) and rules == (POLICIES, VERIFIERS, SCORERS):
        raise UsageError(
            f"The plugin {path} defines no strategy. Give it a subclass of pardec.Drafter or pardec.Processor, "
            "a @pardec.verifier, a @pardec.policy or a @pardec.scorer."
        )
    return list(map(register, strategies))


def _defined(module: ModuleType, base: type) -> list[Any]:
    defined = [
        value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base)
        if value.__module__ == module.__name__ and not name.startswith("_")
    ]
    # An abstract class is a base for the others; without others, it is a mistake that registering explains.
    return [cls for cls in defined if not inspect.isabstract(cls)] or defined
