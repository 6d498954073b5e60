"""Puts a chat through a template, and tells the user what of it the template loses."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pardec.errors import UsageError, first_line
from pardec.text.chat_format import ChatFormat
from pardec.text.messages import REASONING, ROLES, Chat, Message, text_of

MARK = "\N{SECTION SIGN}"  # stands in for a message's content, to see where that lands
FIXED_DATE = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro +%}"


@dataclasses.dataclass(frozen=True)
class Images:
    """The texts that stand for a prompt's images, and the placeholder that a chat template writes for each."""

    placeholder: str
    texts: Sequence[str]

    def none(self) -> "Images":
        return Images(self.placeholder, ())

    def before(self, text: str) -> str:
        """Returns a plain text with the placeholders first, unless it has its own."""
        return text if self.placeholder in text else self.placeholder * len(self.texts) + text

    def within(self, chat: Chat) -> Chat:
        """Returns the chat with all contents as parts, and the images first in the user's first message."""
        is_placed = any(self.placeholder in text_of(message) for message in chat)
        first = next((message for message in chat if message["role"] == "user"), None)

        def parts(message: Message) -> list[dict[str, str]]:
            images = [{"type": "image"}] * len(self.texts) if message is first and not is_placed else []
            return [*images, {"type": "text", "text": text_of(message)}]

        return [{**message, "content": parts(message)} for message in chat]

    def expanded(self, text: str) -> str:
        opening, *rest = text.split(self.placeholder)
        if len(rest) != len(self.texts):
            raise UsageError(
                f"The prompt has {self.placeholder} {len(rest)} times, and {len(self.texts)} images. "
                "Give an image for each, or leave it out."
            )
        return opening + "".join(image + after for image, after in zip(self.texts, rest, strict=True))


@dataclasses.dataclass(frozen=True)
class Renderer:
    """A chat template with its variables, run by a tokenizer of transformers."""

    backend: Any
    format: ChatFormat
    is_timeless: bool = False
    images: Images | None = None  # for a model that sees, even if this prompt has none

    @property
    def source(self) -> str:
        try:
            return self.format.template or self.backend.get_chat_template(tools=self.format.variables.get("tools"))
        except ValueError:
            raise UsageError("The model has several chat templates and no default. Give --chat_template.") from None

    def __call__(self, chat: Chat, **ending: bool) -> str:
        """Returns the text. `ending` is transformers' `add_generation_prompt` or `continue_final_message`."""
        parameters = inspect.signature(self.backend.apply_chat_template).parameters
        reserved = {*parameters, "messages"} - {"tools", "documents"}
        if taken := reserved.intersection(self.format.variables):
            raise UsageError(f"{min(taken)} is no variable of a chat template. Remove it from the template's keywords.")
        chat = list(map(self._fitted, chat))
        if self.images is None:
            return self._apply(chat, **ending)
        return self.images.expanded(self._apply(self.images.within(chat), **ending))

    def losses(self, chat: Chat) -> Iterator[str]:
        """Yields what this chat or the variables hold, and the template does not write."""
        yield from (name for name in self.format.variables if not self._reads(name))
        if any("tool_calls" in message for message in chat) and not self._reads("tool_calls"):
            yield "tool_calls"
        for role in {message["role"] for message in chat} - {"user", "assistant"}:
            text = self(chat)
            for index in (index for index, message in enumerate(chat) if message["role"] == role):
                if text == self(with_content(chat, index, text_of(chat[index]) + MARK)):
                    yield f"a {role} message"

    def _apply(self, chat: Chat, **ending: bool) -> str:
        source = FIXED_DATE * self.is_timeless + self.source
        try:
            return self.backend.apply_chat_template(
                chat, tokenize=False, chat_template=source, **ending, **self.format.variables
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise UsageError(f"The chat template refuses this prompt: {first_line(error):.300}") from None

    def _fitted(self, message: Message) -> Message:
        """Returns the message in the form that this template reads."""
        role = message["role"]
        is_named = re.search(f"""["']{re.escape(role)}["']""", self.source)
        if role not in ROLES and not is_named:
            raise UsageError(f"The role {role!r:.40} is unknown to the chat template. Use one of {', '.join(ROLES)}.")
        fitted = {**message, "role": "system" if role == "developer" and not is_named else role}
        if not isinstance(message["content"], str) and not self._takes_parts():
            fitted["content"] = text_of(message)
        reasoning = next((message[name] for name in REASONING if name in message), None)
        return fitted if reasoning is None else dict.fromkeys(REASONING, reasoning) | fitted

    def _reads(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self.source) is not None

    def _takes_parts(self) -> bool:
        contents = (MARK, [{"type": "text", "text": MARK}])
        try:
            as_text, as_parts = (self._apply([{"role": "user", "content": content}]) for content in contents)
        except UsageError:
            return False
        return as_text == as_parts


def with_content(chat: Chat, index: int, content: str) -> Chat:
    """Returns the chat with one message replaced by a bare one of the same role."""
    kept = {} if chat[index]["role"] == "assistant" else chat[index]
    return [*chat[:index], {**kept, "role": chat[index]["role"], "content": content}, *chat[index + 1 :]]
