"""Decides whether a stored run may go on, or give its report, under today's code and machine."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pardec.errors import differences
from pardec.evaluation.bench.contenders import Contender, StrategyContender
from pardec.runtime.settings import Settings

MACHINE = ("device", "versions")
BACKEND = ("kernels", "attention", "dtype", "mesh")
# These follow from the others, or tell what happened rather than what was asked for.
UNCOMPARED = ("drafts", "guarantees", "attention_picked", "source", "earlier_code")

Run = dict[str, Any]  # as in run.json

log = logging.getLogger(__name__)


def as_stored(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the content as it would be read back, with lists for tuples."""
    return json.loads(json.dumps(content))


@dataclasses.dataclass(frozen=True)
class Resumption:
    """Rounds that are compared must be timed alike, so an unfinished run is held to more than a finished one."""

    contenders: Sequence[Contender]
    total_rounds: int
    backend: Mapping[str, Any]  # as given to `load`

    def changes(self, stored: Run, run: Run, rounds: int) -> list[str]:
        """Returns, in words, what forbids using a folder that holds `rounds` rounds."""
        old = _comparable(self._migrated(stored))
        new = _comparable(run)
        if rounds >= self.total_rounds and any(old.get(key) != new[key] for key in MACHINE):
            # Nothing is timed, so it does not matter what this machine would choose by itself.
            unasked = [key for key in BACKEND if self.backend.get(key) in ("auto", None)]
            new |= {key: old.get(key) for key in (*MACHINE, *unasked)}
        return list(differences(old, new))

    def continued(self, stored: Run, run: Run, rounds: int) -> Run:
        """Returns what run.json is to say from now on."""
        if rounds >= self.total_rounds:
            log.info("This run is finished, so nothing is timed. It was measured on %s.", stored["device"])
            return stored
        kept = {key: stored[key] for key in ("attention_picked", "earlier_code") if key in stored}
        if _code(stored) != _code(run):
            log.warning(
                "pardec has changed since this run began, so its remaining rounds may be timed differently. "
                "For figures to publish, name a new folder."
            )
            kept["earlier_code"] = [*kept.get("earlier_code", []), {"rounds": rounds, **_code(stored)}]
        return run | kept

    def _migrated(self, stored: Run) -> Run:
        """Returns the stored run as today's pardec would have described it."""
        own = {each.label: each for each in self.contenders if isinstance(each, StrategyContender)}
        contenders = {
            label: own[label].respelled(text) if label in own else text
            for label, text in stored.get("contenders", {}).items()
        }
        defaults = as_stored(Settings().record())
        later = {"swept_settings": [], "passes_only": False}
        return later | stored | {"settings": defaults | stored.get("settings", {}), "contenders": contenders}


def _comparable(run: Run) -> Run:
    libraries = {name: version for name, version in run.get("versions", {}).items() if name != "pardec"}
    return {key: value for key, value in run.items() if key not in UNCOMPARED} | {"versions": libraries}


def _code(run: Run) -> dict[str, str | None]:
    return {"pardec": run["versions"].get("pardec"), "source": run.get("source")}
