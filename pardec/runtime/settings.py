"""How to sample and when to stop: the same for every strategy."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from pardec.core.sampling import Sampler
from pardec.errors import UsageError, check_range, unknown

DEFAULT_NEW_TOKENS = 256
SMALLEST = 1e-30  # float32 flushes much smaller settings to zero

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments of `generate`. A checkpoint's own sampling defaults never apply."""

    max_new_tokens: int | None = None  # None is 256, or as many as the context has room for
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: Sequence[str] = ()
    raw: bool = False  # leave out the chat template
    logprobs: bool = False  # return each token's log-probability

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Settings":
        names = [field.name for field in dataclasses.fields(cls)]
        if stranger := next((key for key in keywords if key not in names), None):
            raise unknown("setting", stranger, names)
        settings = cls(**keywords)
        filters = {"top_k": settings.top_k != 0, "top_p": settings.top_p != 1, "min_p": settings.min_p != 0}
        if (idle := [name for name, given in filters.items() if given]) and not settings.temperature:
            log.warning("Decoding is greedy, so %s changes nothing. Set a temperature to sample.", " or ".join(idle))
        return settings

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            check_range("max_new_tokens", self.max_new_tokens, 1, whole=True)
        check_range("temperature", self.temperature, 0, 1e6)
        check_range("top_k", self.top_k, 0, whole=True)
        check_range("top_p", self.top_p, 0, 1, above=True)
        check_range("min_p", self.min_p, 0, 1)
        check_range("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_range("seed", self.seed, 0, 2**32 - 1, whole=True)
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise UsageError(f"Each stop must be a string that is not empty, unlike one of {self.stop!r}.")

    def sampler(self) -> Sampler:
        def unless(off: float, value: float) -> Any:
            return None if value == off else np.float32(max(value, SMALLEST))

        penalty = unless(1, self.repetition_penalty)
        if not self.temperature:
            return Sampler(penalty)
        return Sampler(
            penalty, unless(0, self.temperature), self.top_k or None, unless(1, self.top_p), unless(0, self.min_p)
        )
