"""Regular expressions and JSON schemas as a logit processor. llguidance parses on the host, called from the loop."""

import dataclasses
import functools
import itertools
import json
import operator
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pardec.core.processors import Logits, Processor
from pardec.core.row import Row
from pardec.errors import UsageError
from pardec.text.tokenizer import Tokenizer

# Free whitespace lets a small model write nothing else.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MOST_MATCHERS = 64  # of one grammar; each follows one row
MOST_UNDONE = 32  # tokens that a matcher is rolled back by, before another one is made

_parsers: weakref.WeakValueDictionary[int, "Parser"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def read_schema(given: Any) -> Any:
    """Returns a JSON schema from itself, from its text, or from its file."""
    if not isinstance(given, Mapping | str | os.PathLike):
        raise UsageError(f"json_schema must be a dict, JSON text or a file, not {given!r:.60}.")
    try:
        if isinstance(given, Mapping):
            return json.loads(json.dumps(dict(given)))
        return json.loads(str(given) if str(given).lstrip().startswith("{") else Path(given).expanduser().read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the json_schema {given} ({error.strerror}). Give a file or JSON text.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"The json_schema is not JSON: {error}.") from None


class Grammar:
    """A compiled regular expression or schema. Programs can use it for as long as it is kept."""

    def __init__(self, name: str, source: str):
        from llguidance import LLMatcher

        try:
            if name == "regex":
                text = LLMatcher.grammar_from_regex(source)
            else:
                text = LLMatcher.grammar_from_json_schema(source, JSON_STYLE)
            fault = LLMatcher.validate_grammar(text)
        except ValueError as error:
            fault = str(error)
        if fault:
            raise UsageError(f"The {name} cannot be compiled. Change what this names: {' '.join(fault.split()):.300}")
        self._text = text
        self._parsers: dict[Any, Parser] = {}

    def processor(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: tuple[int, ...]) -> "Constraint":
        if not end_tokens:
            raise UsageError("A regex or json_schema needs an end token, and this model has none. Give it end_tokens.")
        vocabulary = _vocabulary(tokenizer, vocab_size, end_tokens)
        if vocabulary not in self._parsers:
            self._parsers[vocabulary] = Parser(vocabulary, self._text, end_tokens)
        return Constraint(np.int32(self._parsers[vocabulary].number))


grammar_of = functools.lru_cache(16)(Grammar)


@functools.lru_cache(4)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int, end_tokens: tuple[int, ...]) -> Any:
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(tokenizer.backend, vocab_size, list(end_tokens))
    except ValueError as error:
        raise UsageError(f"This model's tokenizer cannot follow a grammar ({error}). Leave the grammar out.") from None


class Parser:
    """Answers as a pure function of the output so far. The matchers that it keeps only save time."""

    def __init__(self, vocabulary: Any, grammar: str, end_tokens: Sequence[int]):
        from llguidance import LLMatcher

        self._fresh = LLMatcher(vocabulary, grammar, log_level=0)
        if self._fresh.is_error():
            raise UsageError(f"The grammar cannot be compiled for this model: {self._fresh.get_error():.300}")
        self._size = vocabulary.vocab_size
        self._end_tokens = list(end_tokens)
        self._matchers: list[tuple[Any, list[int]]] = []  # with the tokens that each has read; the latest is last
        self.lock = threading.Lock()
        self.number = next(_numbers)
        _parsers[self.number] = self

    def mask(self, output: list[int]) -> Bool[np.ndarray, " V"]:
        """Returns the tokens that may come next. Only end tokens follow a draft that breaks the grammar."""
        if (matcher := self._after(output)) is None:
            return np.isin(np.arange(self._size), self._end_tokens)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise UsageError(f"The grammar failed. Simplify it: {matcher.get_error():.300}")
        return np.unpackbits(bits, bitorder="little")[: self._size].astype(bool)

    def allows(self, output: list[int], paths: Int[np.ndarray, "N N"]) -> Bool[np.ndarray, " N"]:
        matcher = self._after(output)
        drafts = (path[(path >= 0) & (path < self._size)].tolist() for path in paths)
        return np.array([matcher is not None and matcher.validate_tokens(draft) == len(draft) for draft in drafts])

    def forced(self, output: list[int], count: int) -> Int[np.ndarray, " n"]:
        matcher = self._after(output)
        tokens = [] if matcher is None else matcher.compute_ff_tokens()
        return np.array([*tokens, *[-1] * count][:count], np.int32)

    def _after(self, output: list[int]) -> Any:
        """Returns a matcher that has read the output, or None if that has ended or breaks the grammar."""
        if any(token in self._end_tokens or not 0 <= token < self._size for token in output):
            return None
        shared = [sum(itertools.takewhile(bool, map(operator.eq, read, output))) for _, read in self._matchers]
        near = [i for i, (_, read) in enumerate(self._matchers) if len(read) - shared[i] <= min(shared[i], MOST_UNDONE)]
        if near:
            best = max(near, key=shared.__getitem__)
            known = shared[best]
            matcher, read = self._matchers.pop(best)
            matcher.rollback(len(read) - known)
        else:
            known = 0
            matcher = self._fresh.deep_copy()
        known += matcher.try_consume_tokens(output[known:])
        if not matcher.is_error():
            self._matchers = [*self._matchers[1 - MOST_MATCHERS :], (matcher, output[:known])]
        return matcher if known == len(output) else None


@dataclasses.dataclass(frozen=True)
class Constraint(Processor):
    """Allows only the tokens after which the output can still match. One program serves every grammar."""

    parser: np.int32
    host: object = object()  # which no other process has, so that the program is not kept on disk

    def apply(self, state: Any, logits: Logits, row: Row, position: Int[Array, ""]) -> Logits:
        allowed = self._ask(Parser.mask, jax.ShapeDtypeStruct(logits.shape, bool), row)
        return jnp.where(allowed | (position != row.length), logits, -jnp.inf)  # a drafter may look further ahead

    def allows(self, state: Any, row: Row, paths: Int[Array, "N N"]) -> Bool[Array, " N"]:
        return self._ask(Parser.allows, jax.ShapeDtypeStruct(paths.shape[:1], bool), row, paths)

    def forced(self, state: Any, row: Row, count: int) -> Int[Array, " n"]:
        return self._ask(functools.partial(Parser.forced, count=count), jax.ShapeDtypeStruct((count,), jnp.int32), row)

    def _ask(self, question: Callable[..., np.ndarray], form: Any, row: Row, *more: Array) -> Array:
        def on_host(*arrays: Array) -> np.ndarray:
            number, is_done, tokens, start, stop, *others = map(np.asarray, arrays)
            if is_done:
                return np.ones(form.shape, form.dtype)
            if (parser := _parsers.get(int(number))) is None:
                raise UsageError("This program's grammar has been released for newer ones. Trace it again.")
            with parser.lock:
                return question(parser, tokens[start:stop].tolist(), *others)

        arrays = self.parser, row.done, row.tokens, row.prompt_length, row.length, *more
        return jax.pure_callback(on_host, form, *arrays, vmap_method="sequential")
