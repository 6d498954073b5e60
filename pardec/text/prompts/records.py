"""Finds the prompt in a record, whatever file or data set the record came from."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pardec.errors import UsageError
from pardec.text.prompts.tables import column_name
from pardec.text.tokenizer import Chat

FIELDS = ("prompt", "question", "text", "messages", "conversations", "turns")
ANSWER_FIELDS = ("answer", "response", "completion", "output")
ROLES = {"human": "user", "gpt": "assistant"}


class Conversation(NamedTuple):
    opening: str | Chat  # the first turn
    later_turns: tuple[str, ...]
    fields: Mapping[str, Any]  # the whole record, with names in lower case
    place: str  # for messages: the file and the line
    last_message: str | None = None  # of a chat that ended with an answer

    def answer(self) -> str | None:
        """What the record itself replies to the opening."""
        given = [self.last_message, *map(self.fields.get, ANSWER_FIELDS)]
        given += [
            each[0].get("content") for each in given if isinstance(each, list) and each and isinstance(each[0], Mapping)
        ]
        return next((str(text) for text in given if isinstance(text, str | int | float) and text != ""), None)

    @contextlib.contextmanager
    def blamed(self, part: str = "") -> Iterator[None]:
        """Says where this conversation stands in any message about it."""
        try:
            yield
        except UsageError as error:
            place = ", ".join(filter(None, (self.place, part)))
            raise UsageError(f"{place}: {error}" if place else str(error)) from None


def to_conversation(record: Any, field: str | None, place: str) -> Conversation:
    if isinstance(record, str):
        record = {field or "prompt": record}
    if not isinstance(record, Mapping):
        raise UsageError(f"{place}: a record is an object or a string, not {record!r:.40}.")
    fields = {column_name(name): value for name, value in record.items()}
    names = [name for name in ((field,) if field else FIELDS) if name in fields]
    filled = [name for name in names if fields[name] not in (None, "", [])]
    if not names:
        raise UsageError(
            f"{place}: there is no field {field or ' or '.join(FIELDS)}, only {', '.join(fields) or 'nothing':.200}. "
            "Name the prompt's field with --field."
        )
    if not filled:
        raise UsageError(f"{place}: its {names[0]} is empty. Fill it in, or remove the record.")
    spellings = [name for name in record if column_name(name) in filled]
    if len(spellings) > 1:
        remedy = "Choose one with --field." if len(filled) > 1 else "Remove one."
        raise UsageError(f"{place}: both {spellings[0]} and {spellings[1]} could be the prompt. {remedy}")

    name = filled[0]
    value = fields[name]
    if name in ("messages", "conversations", "turns") and isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)  # a list in a CSV cell
        except (ValueError, RecursionError):
            raise UsageError(f"{place}: its {name} is not a valid JSON list. Write it with double quotes.") from None
    if isinstance(value, str):
        return Conversation(value, (), fields, place)
    if value and isinstance(value, list) and all(isinstance(turn, str) for turn in value):
        return Conversation(value[0], tuple(value[1:]), fields, place)
    if isinstance(value, list) and all(isinstance(message, Mapping) for message in value):
        chat, answer = _to_chat(value, place)
        return Conversation(chat, (), fields, place, answer)
    raise UsageError(f"{place}: its {name} is {value!r:.40}. Make it text, a list of turns or a list of messages.")


def _to_chat(messages: list[Mapping[str, Any]], place: str) -> tuple[Chat, str | None]:
    """Either common spelling, with a final answer set apart: that is what the model is to write."""
    chat = []
    for given in messages:
        message = {column_name(name): value for name, value in given.items()}
        role = message.get("role", message.get("from"))
        content = message.get("content", message.get("value"))
        if not isinstance(role, str) or not isinstance(content, str):
            raise UsageError(f"{place}: each message needs a role and a content (or from and value), both as text.")
        chat.append({"role": ROLES.get(role := column_name(role), role), "content": content})
    answer = None
    while chat and chat[-1]["role"] == "assistant":
        answer = chat.pop()["content"]
    if not chat:
        raise UsageError(f"{place}: its messages hold nothing to answer. Add a user's message.")
    return chat, answer
