"""What a strategy needs besides the target. It declares typed keys, and finds their values in `row.resources`."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import jax
import numpy as np

from pardec.core.draft import Draft
from pardec.errors import UsageError
from pardec.models.draft import DRAFT_MODEL
from pardec.models.heads.head import Head

Value = TypeVar("Value")


class Loader(Protocol):
    """What a resource may read while it loads.

    Attributes:
        target: The model that is decoded.
        vocab_size: The size of its vocabulary.
        drafts: What `--draft` gave, by kind.
        tokenizer: The target's tokenizer, with `encode_bare(text)` and `decode(tokens)`.
    """

    target: Any
    vocab_size: int
    drafts: Mapping[str, Any]
    tokenizer: Any

    def texts(self, path: str) -> Iterator[Sequence[int]]:
        """Yields the tokens of each text in a file of any form that `--prompts` reads."""

    def head(self, arrays: Mapping[str, Any]) -> Head:
        """Returns a `Head` of those arrays, whose matrices are in the fastest format."""

    def table(self, path: str) -> Mapping[str, Any]:
        """Returns the arrays of a table that `--save_table` wrote."""


@dataclasses.dataclass(frozen=True)
class Resource(abc.ABC, Generic[Value]):
    """The key of some arrays that a strategy needs. They are loaded once, and are arguments of its programs.

    A strategy returns its keys from `required_resources`, and reads each value as `row.resources[key]`.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Bigrams(pardec.Resource):
        ...     path: str
        ...     def load(self, loader):
        ...         return np.load(self.path)
    """

    @abc.abstractmethod
    def load(self, loader: Loader) -> Value:
        """Makes the value. This runs on the host, before compiling.

        Args:
            loader: What it may read.

        Returns:
            A pytree of arrays.
        """

    @property
    def draft_kind(self) -> str | None:
        """The kind of `--draft` that it comes from, if any."""
        return None

    @property
    def paths(self) -> tuple[str, ...]:
        """The files that it reads, which a command must not overwrite."""
        return ()


def declared_resources(method: Any) -> tuple[Resource[Any], ...]:
    """Returns the keys that a strategy or an objective requires, each once."""
    given = method.required_resources()
    keys = tuple(given) if isinstance(given, Iterable) else None
    if keys is None or not all(isinstance(key, Resource) for key in keys):
        raise UsageError(
            f"{method.name}.required_resources gave {given!r:.60}. Return a tuple of instances, as (DraftModel(),)."
        )
    return tuple(dict.fromkeys(keys))


@dataclasses.dataclass(frozen=True)
class DraftModel(Resource[Draft]):
    """The model that `--draft` names, as a `Draft`.

    Attributes:
        bits: 4 or 8 for a quantized copy, or None for the model as it is.

    Example:
        >>> draft = rows.resources[pardec.DraftModel(bits=8)]
    """

    bits: int | None = None

    @property
    def draft_kind(self) -> str:
        return DRAFT_MODEL

    def load(self, loader: Loader) -> Draft:
        return Draft.of(loader.drafts[DRAFT_MODEL], loader.vocab_size, self.bits)


@dataclasses.dataclass(frozen=True)
class SelfDraft(Resource[Draft]):
    """The target as its own `Draft`, which can read the target's KV cache.

    Attributes:
        bits: 4 or 8 for a quantized copy, or None for the target as it is.

    Example:
        >>> draft = rows.resources[pardec.SelfDraft(bits=4)]
    """

    bits: int | None = None

    def load(self, loader: Loader) -> Draft:
        return Draft.of(loader.target, loader.vocab_size, self.bits)


@dataclasses.dataclass(frozen=True)
class TrainedHead(Resource[Head]):
    """A draft head that `--draft` names, as a `Head`.

    Attributes:
        kind: The name of the objective that trained it.

    Example:
        >>> head = rows.resources[pardec.TrainedHead("medusa")]
    """

    kind: str

    @property
    def draft_kind(self) -> str:
        return self.kind

    def load(self, loader: Loader) -> Head:
        return loader.drafts[self.kind]


@dataclasses.dataclass(frozen=True)
class Phrase(Resource[Any]):
    """The tokens of a text, as they would stand within an answer.

    Attributes:
        text: The text, which must have at least one token.

    Example:
        >>> tokens = row.resources[pardec.Phrase("So the answer is")]
    """

    text: str

    def load(self, loader: Loader) -> Any:
        if not (tokens := loader.tokenizer.encode_bare(self.text)):
            raise UsageError(f"The model has no token for {self.text!r:.40}. Give another text.")
        return np.array(tokens, np.int32)


@jax.tree_util.register_static
class Resources:
    """The values of a strategy's resources, by key.

    All rows share them, so they are no leaves: `vmap` over rows passes them on whole. Between programs they are empty.
    """

    def __init__(self, values: Mapping[Resource[Any], Any]):
        self._values = dict(values)

    def __getitem__(self, key: Resource[Value]) -> Value:
        if key not in self._values:
            raise UsageError(f"A strategy reads {key}, which it has not declared. Return it from required_resources.")
        return self._values[key]

    def __reduce__(self) -> Any:
        """The empty one stays itself in a stored program, since resources are told apart by identity."""
        return "NO_RESOURCES" if self is NO_RESOURCES else (Resources, (self._values,))

    def placed_in(self, tree: Any) -> Any:
        """Returns the pytree with these resources in place of any that it holds."""

        def is_resources(node: Any) -> bool:
            return isinstance(node, Resources)

        return jax.tree.map(lambda node: self if is_resources(node) else node, tree, is_leaf=is_resources)


NO_RESOURCES = Resources({})
