"""How to sample and when to stop: the same for every strategy."""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pardec.core.penalties import Ban, CountPenalty, MinNewTokens, RepetitionPenalty
from pardec.core.processors import Processor
from pardec.core.sampling import Sampler
from pardec.core.strategy import Strategy
from pardec.errors import LARGEST_COUNT, UsageError, check_range, unknown
from pardec.media.files import content_digest
from pardec.models.masking import SourceKind
from pardec.runtime.grammars import Grammar, grammar_of, read_schema
from pardec.runtime.processors import checked_processor
from pardec.text.chat_format import ChatFormat
from pardec.text.templates import Template, checked_template

DEFAULT_NEW_TOKENS = 256
SMALLEST = 1e-30  # float32 flushes much smaller settings to zero
LARGEST_IMAGE_SIZE = 3072  # SmolVLM has tokens for six rows and columns of tiles
LISTS = ("banned_tokens", "processors", "stop")  # each may come as an iterator, which can be read only once
SOURCE_SETTINGS = {  # by the kind of source that they are for, with the models that read it
    "audio": (("audio", "language", "task"), "a model that hears, such as openai/whisper-small"),
    "image": (("image", "image_size"), "a model that sees, such as HuggingFaceTB/SmolVLM-256M-Instruct"),
    "text": (("truncate",), "an encoder-decoder, such as google-t5/t5-small"),
}

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The checked keywords of `LanguageModel.generate`, whose docstring describes each."""

    max_new_tokens: int | None = None
    fit_context: bool = False
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    banned_tokens: Sequence[int] = ()
    min_new_tokens: int = 0
    ignore_eos: bool = False
    processors: Sequence[Processor] = ()
    regex: str | None = None
    json_schema: Mapping[str, Any] | str | os.PathLike[str] | None = None
    seed: int = 0
    stop: Sequence[str] = ()
    template: Template | None = None
    raw: bool = False
    system: str | None = None
    chat_template: str | os.PathLike[str] | None = None
    template_kwargs: Mapping[str, Any] | str | None = None
    logprobs: bool = False
    prefix_cache: int | None = None
    audio: Any = None
    language: str | None = None
    task: str | None = None
    image: Any = None
    image_size: int | None = None
    truncate: bool = False
    checkpoint_rules: bool = True

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Settings":
        names = [field.name for field in dataclasses.fields(cls)]
        for key in keywords:
            if key not in names:
                raise unknown("setting", key, names)
        settings = cls(**keywords)
        filters = {"top_k": settings.top_k != 0, "top_p": settings.top_p != 1, "min_p": settings.min_p != 0}
        if (idle := [name for name, given in filters.items() if given]) and not settings.temperature:
            log.warning("Decoding is greedy, so %s changes nothing. Set a temperature to sample.", " or ".join(idle))
        return settings

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            check_range("max_new_tokens", self.max_new_tokens, 1, whole=True)
        if self.prefix_cache is not None:
            check_range("prefix_cache", self.prefix_cache, 0, whole=True)
        if self.image_size is not None:
            check_range("image_size", self.image_size, 1, LARGEST_IMAGE_SIZE, whole=True)
        for name in ("language", "task", "regex"):
            if not isinstance(getattr(self, name), str | None):
                raise UsageError(f"{name} must be text, not {getattr(self, name)!r:.60}.")
        check_range("temperature", self.temperature, 0, 1e6)
        check_range("top_k", self.top_k, 0, whole=True)
        check_range("top_p", self.top_p, 0, 1, above=True)
        check_range("min_p", self.min_p, 0, 1)
        check_range("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_range("presence_penalty", self.presence_penalty, -1000, 1000)
        check_range("frequency_penalty", self.frequency_penalty, -1000, 1000)
        check_range("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens or LARGEST_COUNT, whole=True)
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else self.stop or ())
        for name in LISTS:
            if not isinstance(value := getattr(self, name), Iterable) or isinstance(value, str):
                raise UsageError(f"{name} must be a list, not {value!r:.60}.")
            object.__setattr__(self, name, tuple(value))
        for token in self.banned_tokens:
            check_range("Each of banned_tokens", token, 0, LARGEST_COUNT, whole=True)
        object.__setattr__(self, "banned_tokens", tuple(map(int, self.banned_tokens)))
        object.__setattr__(self, "processors", tuple(map(checked_processor, self.processors)))
        check_range("seed", self.seed, 0, 2**32 - 1, whole=True)
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise UsageError(f"Each stop must be a string that is not empty, unlike one of {self.stop!r}.")
        if self.template is not None:
            object.__setattr__(self, "template", checked_template(self.template))
        if self.raw and self.chat_format.template:
            raise UsageError("raw leaves out the chat template, and chat_template gives one. Leave out one of them.")
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", read_schema(self.json_schema))
        if self.regex is not None and self.json_schema is not None:
            raise UsageError("regex and json_schema each describe the whole output. Leave out one of them.")
        for name in ("ignore_eos", "min_new_tokens", "banned_tokens") if self.grammar else ():
            if getattr(self, name):
                raise UsageError(f"{name} might forbid the only token that the grammar allows. Leave it out.")
        _ = self.chat_format

    @functools.cached_property
    def grammar(self) -> Grammar | None:
        if self.json_schema is not None:
            return grammar_of("json_schema", json.dumps(self.json_schema))
        return None if self.regex is None else grammar_of("regex", self.regex)

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat.of(self.system, self.chat_template, self.template_kwargs)

    @property
    def images(self) -> list[Any]:
        return list(self.image) if isinstance(self.image, list | tuple) else [self.image] * (self.image is not None)

    def check_source(self, kind: SourceKind | None) -> None:
        """Refuses what only another kind of model would read."""
        for other, (names, example) in SOURCE_SETTINGS.items():
            for name in names if other != kind else ():
                if (value := getattr(self, name)) is not None and value is not False:
                    raise UsageError(f"This model has no use for {name}. Leave it out, or name {example}.")

    def sampler(self, rules: Sequence[Processor] = ()) -> Sampler:
        def unless(off: float, value: float) -> Any:
            return None if value == off else np.float32(max(value, SMALLEST))

        if not self.temperature:
            return Sampler(self.all_processors(rules))
        return Sampler(
            processors=self.all_processors(rules),
            temperature=unless(0, self.temperature),
            top_k=self.top_k or None,
            top_p=unless(1, self.top_p),
            min_p=unless(0, self.min_p),
        )

    def all_processors(self, rules: Sequence[Processor] = ()) -> tuple[Processor, ...]:
        """Returns the built-in processors that the settings ask for, a checkpoint's `rules`, and the user's own."""
        built_in: list[Processor] = []
        if self.repetition_penalty != 1:
            built_in.append(RepetitionPenalty(float(self.repetition_penalty)))
        if self.presence_penalty or self.frequency_penalty:
            built_in.append(CountPenalty(float(self.presence_penalty), float(self.frequency_penalty)))
        if self.banned_tokens:
            built_in.append(Ban(np.array(self.banned_tokens, np.int32)))
        if self.ignore_eos or self.min_new_tokens:
            built_in.append(MinNewTokens(np.int32(LARGEST_COUNT if self.ignore_eos else self.min_new_tokens)))
        return (*built_in, *rules, *self.processors)

    def check_fits(self, strategy: Strategy, vocab_size: int) -> None:
        """Refuses what this strategy or this vocabulary cannot honour."""
        if invalid := [token for token in self.banned_tokens if token >= vocab_size]:
            raise UsageError(f"banned_tokens has {invalid[0]}, but the model's ids are 0 to {vocab_size - 1}.")
        if len(set(self.banned_tokens)) == vocab_size:
            raise UsageError("banned_tokens has every token. Leave the model at least one.")
        if self.template is not None:
            strategy.check_template()
        unmasks = strategy.guarantee == "lossy" and "autoregressive" not in strategy.suits
        if unmasks and self.grammar:
            raise UsageError(
                f"A grammar needs the tokens from left to right, and {strategy.name} unmasks them in any order. "
                "Use a causal strategy, or a template."
            )
        if unmasks and (ordered := [processor for processor in self.processors if processor.left_to_right]):
            raise UsageError(
                f"The processor {ordered[0].name} needs the tokens from left to right, and {strategy.name} unmasks "
                "them in any order. Use a causal strategy, or set left_to_right = False if the order does not matter."
            )

    def record(self) -> dict[str, Any]:
        """Returns the settings as they are stored in JSON."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        media = {"audio": _named(self.audio), "image": list(map(_named, self.images)) or None}
        return values | self.chat_format.record() | media | {"processors": list(map(str, self.processors))}


def _named(media: Any) -> str | None:
    """Returns a file's path, and for anything else a digest."""
    if media is None:
        return None
    return os.fspath(media) if isinstance(media, str | os.PathLike) else f"content {content_digest(media)}"
