"""Finds the whole prompt in a record, whatever file or data set the record came from."""

import contextlib
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pardec.errors import UsageError
from pardec.media.files import within
from pardec.system.notices import Notices
from pardec.text.messages import Chat, Message, as_chat, parsed, text_of, to_message
from pardec.text.prompts import fields as known
from pardec.text.prompts.fields import MISSING, at_path, by_name, column_name, is_filled


class Conversation(NamedTuple):
    """A record, as a model is to be asked it.

    Attributes:
        opening: The first turn, after any system prompt and history.
        later_turns: The user's further turns.
        fields: The whole record, with names in lower case.
        place: The file and the line, for messages.
        replies: The assistant's messages that ended its chat, which are what the model is to write.
        variables: The chat template's variables: tools, documents and keywords.
        is_chat: Whether the record was written for a chat model.
        left_out: Its fields that belong to a prompt, and are not in this one.
        media: Its sound or images, by the setting that they stand for.
        is_transcript: Whether the opening is what its sound says, and so no prompt for a model that hears it.
    """

    opening: str | Chat
    later_turns: tuple[str, ...]
    fields: Mapping[str, Any]
    place: str
    replies: Chat = ()
    variables: Mapping[str, Any] = types.MappingProxyType({})
    is_chat: bool = False
    left_out: tuple[str, ...] = ()
    media: Mapping[str, Any] = types.MappingProxyType({})
    is_transcript: bool = False

    def prompt(self, answers: Sequence[str] = ()) -> str | Chat:
        """Returns the prompt of the turn that follows these answers."""
        if not (self.is_chat or answers):
            return self.opening
        chat = as_chat(self.opening)
        for answer, turn in zip(answers, self.later_turns, strict=False):
            chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
        return chat

    def as_read_by(self, kind: str | None, notices: Notices) -> "Conversation":
        """Returns it for a model whose encoder reads that kind of source, or for None one without an encoder."""
        if self.media and kind not in self.media and self.opening == "":
            raise _no_prompt(self.fields)
        for name in self.media.keys() - {kind}:
            notices.warn(f"This model does not read a record's {name}, so that is not part of the prompt.")
        media = {name: media for name, media in self.media.items() if name == kind}
        if "audio" in media and self.is_transcript:
            return self._replace(opening="", later_turns=(), is_chat=False, media=media)
        return self._replace(media=media)

    def answer(self, is_heard: bool = False) -> str | None:
        """Returns what the record itself replies to the opening, or for a model that hears what its sound says."""
        # MATH's answer is only the last number of its solution.
        names: Sequence[str] = ("solution", *known.ANSWERS) if "problem" in self.fields else known.ANSWERS
        names = (*known.TRANSCRIPTS, *names) if is_heard else names
        for value in (*map(text_of, self.replies[:1]), *map(self.fields.get, names)):
            value = value[0] if isinstance(value, list) and value else value
            value = value.get("content") if isinstance(value, Mapping) else value
            if isinstance(value, str | int | float) and is_filled(value):
                return str(value)
        return None

    def own_id(self) -> dict[str, str | int]:
        """Returns the field `id` for an output's record, if the record has one under any usual name."""
        found = (value for value in map(self.fields.get, known.IDS) if isinstance(value, str | int) and value != "")
        return next(({"id": value} for value in found), {})

    def blamed(self, part: str = "") -> contextlib.AbstractContextManager[None]:
        """Says where this conversation stands in any message about it."""
        return _blamed(", ".join(filter(None, (self.place, part))))


class RecordReader:
    """Turns one source's records into conversations, and warns once of each field that it leaves out."""

    def __init__(self, field: str | None = None, folder: Path = Path()):
        """The paths of sounds and images start from `folder`."""
        self._field = field and column_name(field)
        self._folder = folder
        self._notices = Notices(__name__)

    def read(self, place: str, record: Any) -> Conversation:
        conversation = to_conversation(record, self._field, place)
        for name in conversation.left_out:
            if name in (*known.SETTINGS, *known.SOUND_SETTINGS):
                message = f"its {name} is not applied, since all prompts of a run share the run's settings."
            else:
                message = f"its {name} is not part of the prompt. --field joins several texts, as in --field a,b."
            self._notices.warn(message, place)
        return conversation._replace(media={name: within(self._folder, x) for name, x in conversation.media.items()})

    def read_all(self, records: Iterable[tuple[str, Any]]) -> Iterator[Conversation]:
        return (self.read(place, record) for place, record in records)


def to_conversation(record: Any, field: str | None, place: str) -> Conversation:
    with _blamed(place):
        if isinstance(record, str):
            record = {field or "prompt": record}
        if not isinstance(record, Mapping):
            raise UsageError(f"a record is an object or a string, not {record!r:.40}.")
        fields = by_name(record)
        media = {setting: fields[name] for name, setting in known.MEDIA.items() if _is_given(fields.get(name))}
        if media and not field and not any(is_filled(at_path(fields, name)) for name in known.PROMPTS):
            bare = _whole(Conversation("", (), fields, place, media=media), {}, ())
            known_texts = (*known.MEDIA, *known.IDS, *known.ANSWERS, *known.SHARED, "category")
            texts = [name for name, value in fields.items() if isinstance(value, str) and name not in known_texts]
            return bare if "audio" in media else bare._replace(left_out=tuple(texts))
        names = _prompt_fields(record, fields, field)
        conversation = _bare(names, fields, place, is_chosen=bool(field))
        is_transcript = "audio" in media and not field and names != ["prompt"]
        conversation = conversation._replace(media=media, is_transcript=is_transcript)
        # A request's tools and system prompt stand beside its messages.
        holder = at_path(fields, names[0].rpartition(".")[0]) if names[0] not in fields else None
        return _whole(conversation, by_name(holder) if isinstance(holder, Mapping) else {}, names)


@contextlib.contextmanager
def _blamed(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}" if place else str(error)) from None


def _prompt_fields(record: Mapping[Any, Any], fields: Mapping[str, Any], field: str | None) -> list[str]:
    """Returns the field that holds the prompt, or those whose texts make it up."""
    if field:
        wanted = [field] if field in fields else [name.strip() for name in field.split(",")]
        present = [name for name in wanted if at_path(fields, name) is not MISSING]
        absent = " or ".join(name for name in wanted if name not in present)
    else:
        present = [name for name in known.PROMPTS if at_path(fields, name) is not MISSING]
        present = present or ["data"] * _is_ultrachat(fields)
        absent = ""
    if absent or not present:
        raise _no_prompt(fields, absent)
    names = [name for name in present if is_filled(at_path(fields, name))]
    if not names:
        raise UsageError(f"its {present[0]} is empty. Fill it in, or remove the record.")
    names = names if field else _likeliest(names, fields)

    spellings = [str(name) for name in record if column_name(name) in names]
    if len(spellings) > len(names):
        raise UsageError(f"both {spellings[0]} and {spellings[1]} could be the prompt. Remove one.")
    if len(names) > 1 and not field:
        raise UsageError(f"both {names[0]} and {names[1]} could be the prompt. Choose one with --field.")
    if names == ["instruction"] and "," not in (field or ""):
        names += [name for name in known.INPUTS if is_filled(fields.get(name))]
    return names


def _no_prompt(fields: Mapping[str, Any], absent: str = "") -> UsageError:
    absent = absent or " or ".join(name for name in known.PROMPTS if "." not in name)
    return UsageError(
        f"there is no field {absent}, only {', '.join(fields) or 'nothing':.200}. Name the prompt's field with --field."
    )


def _is_ultrachat(fields: Mapping[str, Any]) -> bool:
    """Its first release has only an id, and the turns of both sides as `data`."""
    return fields.keys() == {"id", "data"} and _are_texts(fields["data"])


def _likeliest(names: list[str], fields: Mapping[str, Any]) -> list[str]:
    """Drops the fields that only repeat another one."""
    usual = [name for name in names if name in known.USUAL]
    if usual == ["text"] and "instruction" in names:  # Alpaca's text is a template with the answer filled in
        return ["instruction"] if str(fields["instruction"]) in str(fields["text"]) else ["text", "instruction"]
    if len(usual) == 2 and usual[0] not in known.CHATS and usual[1] in known.CHATS:  # UltraChat repeats its first turn
        turns = parsed(fields[usual[1]])
        texts = [turn.get("content") if isinstance(turn, Mapping) else turn for turn in _listed(turns)[:2]]
        if str(fields[usual[0]]).strip() in (str(text).strip() for text in texts):
            return usual[1:]
    return usual or names


def _bare(names: list[str], fields: Mapping[str, Any], place: str, is_chosen: bool) -> Conversation:
    """Reads the prompt's own fields."""
    values = [at_path(fields, name) for name in names]
    if len(names) > 1:
        for name, value in zip(names, values, strict=True):
            if not isinstance(value, str):
                raise UsageError(f"its {name} is {value!r:.40}, which cannot be joined to the prompt. Make it text.")
        return Conversation("\n".join(values), (), fields, place)

    name = names[0]
    value = values[0]
    is_list_in_a_cell = name in known.CHATS and isinstance(value, str) and value.lstrip().startswith("[")
    if is_list_in_a_cell and isinstance(value := parsed(value), str):
        raise UsageError(f"its {name} is not a valid JSON list. Write it with double quotes.")
    if isinstance(value, str):
        return Conversation(value, (), fields, place)
    if all(isinstance(turn, Mapping) and by_name(turn).keys() == {"content"} for turn in _listed(value) or [None]):
        value = [by_name(turn)["content"] for turn in value]  # Arena-Hard's turns
    if name == "data" and not is_chosen:
        value = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(value)]

    if _are_texts(value):
        conversation = Conversation(value[0], tuple(value[1:]), fields, place, is_chat=True)
        if conversation.later_turns and not (is_chosen or name in known.CHATS or conversation.own_id()):
            raise UsageError(
                f"its {name} may be {len(value)} prompts or the turns of one conversation. "
                f"Write a record for each prompt, or for turns add --field {name}."
            )
        return conversation
    if not all(isinstance(message, Mapping) for message in _listed(value) or [None]):
        raise UsageError(f"its {name} is {value!r:.40}. Make it text, a list of turns or a list of messages.")
    chat: list[Message] = list(map(to_message, value))
    replies: list[Message] = []
    while chat and chat[-1]["role"] == "assistant" and fields.get("continue_final_message") is not True:
        replies.insert(0, chat.pop())
    if not chat:
        raise UsageError("its messages hold nothing to answer. Add a user's message.")
    return Conversation(chat, (), fields, place, replies, is_chat=True)


def _whole(conversation: Conversation, request: Mapping[str, Any], used: Sequence[str]) -> Conversation:
    """Adds the system prompt and the template's variables, and lists what is left."""
    given = {
        name: value
        for name, value in {**conversation.fields, **request}.items()
        if name not in (*used, *known.MEDIA) and is_filled(parsed(value) if name in known.SHARED else value)
    }
    chat = as_chat(conversation.opening)
    if "instructions" not in request:  # the name of a system prompt only in a request of OpenAI's
        given.pop("instructions", None)
    system = next((given[name] for name in known.SYSTEMS if isinstance(given.get(name), str)), None)
    if system is not None and chat[0]["role"] != "system" and not any(system in text_of(each) for each in chat):
        chat.insert(0, {"role": "system", "content": system})
        conversation = conversation._replace(opening=chat, is_chat=True)

    text = "\n".join(map(text_of, chat))
    unplaced = [name for name in (*known.UNPLACED, *known.SYSTEMS) if name in given]
    unplaced = [name for name in unplaced if not any(path.startswith(f"{name}.") for path in used)]
    left_out = [
        name for name in unplaced if not all(str(part) in text for part in _listed(given[name]) or [given[name]])
    ]
    left_out += [name for name in known.SETTINGS if name in request]
    left_out += [name for name in known.SOUND_SETTINGS if name in given and "audio" in conversation.media]
    variables = _variables(given)
    left_out += [name for name in known.VARIABLES if name in given and name not in variables]
    return conversation._replace(variables=variables, left_out=tuple(left_out))


def _variables(given: Mapping[str, Any]) -> dict[str, Any]:
    variables = {name: parsed(given[name]) for name in known.VARIABLES if _are_objects(parsed(given.get(name)))}
    if "tools" not in variables and _are_objects(functions := parsed(given.get("functions"))):  # OpenAI's older name
        variables["tools"] = [{"type": "function", "function": function} for function in functions]
    for name in (name for name in known.KEYWORDS if name in given):
        if not isinstance(keywords := parsed(given[name]), Mapping):
            raise UsageError(f"its {name} must be a JSON object, not {keywords!r:.40}. Mend or remove it.")
        variables |= {key: value for key, value in keywords.items() if value is not None}
    return variables


def _is_given(media: Any) -> bool:
    """An array cannot be compared with the spellings of nothing."""
    return is_filled(media) if isinstance(media, str | float | None) else not (isinstance(media, list) and not media)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _are_texts(value: Any) -> bool:
    return all(isinstance(item, str) for item in _listed(value) or [None])


def _are_objects(value: Any) -> bool:
    return all(isinstance(item, Mapping) for item in _listed(value) or [None])
