"""Loads the resources that a strategy declares."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pardec.core.resources import declared_resources
from pardec.core.strategy import Strategy
from pardec.kernels.xla import Kernels
from pardec.models.heads.head import Head
from pardec.runtime.tables import read_table
from pardec.text.messages import as_chat, text_of
from pardec.text.prompts.files import PromptFile
from pardec.text.tokenizer import Tokenizer


@dataclasses.dataclass
class ResourceLoader:
    """The `Loader` that `Resource.load` gets."""

    target: Any
    vocab_size: int
    drafts: Mapping[str, Any]
    tokenizer: Tokenizer

    def texts(self, path: str) -> Iterator[list[int]]:
        for each in PromptFile(Path(path)):
            opening = map(text_of, as_chat(each.opening))
            with each.blamed():
                texts = filter(None, (*opening, *each.later_turns, each.answer()))
                yield from (self.tokenizer.encode(text, raw=True) for text in texts)

    def head(self, arrays: Mapping[str, Any]) -> Head:
        return Head.of(arrays, {}, getattr(self.target, "kernels", Kernels()))

    def table(self, path: str) -> Mapping[str, Any]:
        return read_table(path, self.tokenizer)._asdict()


def required_drafts(strategy: Strategy) -> list[str]:
    """Returns the kinds of --draft that a strategy cannot do without."""
    return list(dict.fromkeys(filter(None, (resource.draft_kind for resource in declared_resources(strategy)))))


def paths_read_by(strategy: Strategy) -> list[str]:
    return [path for resource in declared_resources(strategy) for path in resource.paths]
