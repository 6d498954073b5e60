"""Streams the records of a JSON array, or of JSON Lines, without holding the file in memory."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from pardec.text.prompts.lines import MAX_RECORD, LineError, TextSource, too_long

MAX_NESTING = 32
MAX_TURNS = 200  # a longer list is no conversation, and is not held in memory
SPEAKERS = ("user", "assistant", "human", "gpt")
PIECE = 1 << 16
SPACE = re.compile(r"[\s\ufeff\x1a]*")  # with the marks that joining files leaves between records


class _Scanner:
    def __init__(self, source: TextSource):
        self._source = source
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            space = SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._move(self._at + 1)
        return found

    def record(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except RecursionError:
                raise _too_deep(line) from None
            except json.JSONDecodeError as error:
                cut_short = "\n" not in self._text[error.pos :]  # no JSON token spans lines
                if cut_short and len(self._text) - self._at > MAX_RECORD:
                    raise too_long(line) from None
                if not (cut_short and self._read_more()):
                    line += self._text.count("\n", self._at, min(error.pos, len(self._text.rstrip())))
                    raise LineError(
                        line, f"this is not valid JSON ({error.msg.removesuffix(' at')}). Repair it."
                    ) from None
            except ValueError:
                raise LineError(line, "a number here has too many digits. Put it in quotes.") from None
            else:
                if end - self._at > MAX_RECORD:
                    raise too_long(line)
                if _nesting(value) > MAX_NESTING:
                    raise _too_deep(line)
                self._move(end)
                return line, value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._source.read(max(PIECE, len(self._text) - self._at))
        if more:
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)


def _too_deep(line: int) -> LineError:
    return LineError(line, f"this record nests deeper than {MAX_NESTING} levels. Flatten it.")


def _nesting(value: Any) -> int:
    depth = 0
    level = [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def read_json(source: TextSource, by_line: bool) -> Iterator[tuple[int, Any]]:
    """Yields each record with its line. Either form is read under either extension, since people mix them up.

    `by_line` says that the file is named as JSON Lines, where a list among other lines may be one conversation.
    """
    scanner = _Scanner(source)
    is_first = True
    while scanner.peek():
        line = scanner.line
        if scanner.take("["):
            items = _array_items(scanner)
            opening = list(itertools.islice(items, MAX_TURNS))
            is_short_line = len(opening) < MAX_TURNS and scanner.line == line
            if by_line and is_short_line and (not is_first or scanner.peek()):
                _refuse_conversation(line, [item for _, item in opening])
            yield from itertools.chain(opening, items)
        else:
            yield scanner.record()
        is_first = False


def _array_items(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    while not scanner.take("]"):
        yield scanner.record()
        if not scanner.take(",") and scanner.peek() != "]":
            raise LineError(scanner.line, "the array needs a comma or a closing bracket here. Is the file whole?")


def _refuse_conversation(line: int, items: list[Any]) -> None:
    has_messages = any(isinstance(item, dict) and item.get("role", item.get("from")) in SPEAKERS for item in items)
    if len(items) > 1 and (has_messages or any(isinstance(item, str) for item in items)):
        field = "messages" if has_messages else "turns"
        raise LineError(
            line,
            f'this list may be one conversation or {len(items)} prompts. For one, write {{"{field}": [...]}}; '
            "for a prompt per item, add --format json.",
        )
