"""Prompts to token ids and back, exactly as transformers does it."""

import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from pardec.errors import UsageError

Chat = Sequence[Mapping[str, Any]]  # messages with a role and a content
Prompt = str | Chat | Sequence[int]

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def is_token_ids(prompt: Any) -> bool:
    return not isinstance(prompt, str | bytes) and all(isinstance(token, numbers.Integral) for token in prompt)


class Tokenizer:
    """For a model without tokenizer files: prompts are token ids, and text is those ids written out."""

    def templates(self, raw: bool) -> bool:
        """Whether text prompts go through a chat template."""
        return False

    def timeless(self) -> "Tokenizer":
        """For a chat template that writes today's date: with one that never changes."""
        return self

    def vocabulary(self) -> dict[str, int]:
        return {}

    def piece(self, token: int) -> str | None:
        return next((piece for piece, each in self.vocabulary().items() if each == token), None)

    def first_difference(self, other: "Tokenizer") -> int | None:
        """An id on which the two disagree. Either may have ids that the other leaves unused, such as a mask."""
        theirs = other.vocabulary()
        pieces = {token: piece for piece, token in theirs.items()}
        ours = self.vocabulary().items()
        return min((n for piece, n in ours if pieces.get(n, piece) != piece or theirs.get(piece, n) != n), default=None)

    def frame(self) -> list[int]:
        """The tokens that it puts around any text."""
        return []

    def encode(self, prompt: str | Chat, raw: bool) -> list[int]:
        raise UsageError(
            "This model has no tokenizer.json. Copy its tokenizer's files into the folder, or pass token ids."
        )

    def encode_bare(self, text: str) -> list[int]:
        """Returns the tokens of a part of an answer, without chat template or frame."""
        return self.encode(text, raw=True)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(f"<{token}>" for token in tokens)

    def encode_answered(self, chat: Chat, end_tokens: Sequence[int]) -> tuple[list[int], list[bool]]:
        """The tokens of a chat that ends with an answer, and which of them the assistant wrote."""
        return self.encode(chat, raw=False), []


class TransformersTokenizer(Tokenizer):
    def __init__(self, backend: Any, preamble: str = ""):
        self._backend = backend
        self._preamble = preamble

    def timeless(self) -> Tokenizer:
        return TransformersTokenizer(self._backend, "{% macro strftime_now(format) %}01 Jan 2025{% endmacro +%}")

    def templates(self, raw: bool) -> bool:
        return bool(self._backend.chat_template) and not raw

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def frame(self) -> list[int]:
        return self._tokenize("", add_special_tokens=True)

    def encode(self, prompt: str | Chat, raw: bool) -> list[int]:
        if self.templates(raw):
            return self._tokenize(self._render(prompt), add_special_tokens=False)  # the template writes its own
        if isinstance(prompt, str):
            return self._tokenize(prompt, add_special_tokens=True)
        if len(prompt) == 1:
            return self._tokenize(prompt[0]["content"], add_special_tokens=True)
        raise UsageError(f"A chat of {len(prompt)} messages needs a chat template. Use an instruct model, without raw.")

    def encode_bare(self, text: str) -> list[int]:
        return self._tokenize(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), clean_up_tokenization_spaces=False)

    def encode_answered(self, chat: Chat, end_tokens: Sequence[int]) -> tuple[list[int], list[bool]]:
        if not self.templates(raw=False):
            prompt = self.encode(chat[:-1], raw=True)
            answer = self._tokenize(chat[-1]["content"], False)
            answer += end_tokens[:1]
            return prompt + answer, [False] * len(prompt) + [True] * len(answer)
        # The last turn starts as in decoding, which some templates write otherwise than a finished turn.
        opening = self._render(chat[:-1])
        whole = self._render(chat, awaits_answer=False)
        text = whole if whole.startswith(opening) else opening + chat[-1]["content"] + self.decode(end_tokens[:1])
        tokens = self._tokenize(text, add_special_tokens=False)
        spans = [(opening, text)] + [
            (self._render(chat[:turn]), self._render(chat[: turn + 1], awaits_answer=False))
            for turn in range(1, len(chat) - 1)
            if chat[turn]["role"] == "assistant"
        ]
        is_answer = [False] * len(tokens)
        for before, after in spans:
            if text.startswith(after) and after.startswith(before):  # some templates rewrite earlier turns
                start, end = (len(self._tokenize(part, add_special_tokens=False)) for part in (before, after))
                for index in range(start, min(end, len(tokens))):
                    is_answer[index] = True
                    if tokens[index] in end_tokens:  # what a template adds after it is never generated
                        break
        return tokens, is_answer

    def _render(self, prompt: str | Chat, awaits_answer: bool = True) -> str:
        from jinja2 import TemplateError

        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            return self._backend.apply_chat_template(
                chat,
                add_generation_prompt=awaits_answer,
                tokenize=False,
                chat_template=self._preamble + self._backend.get_chat_template(),
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"The model's chat template refuses this prompt: {error}") from None

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"The prompt is not valid Unicode near {text[error.start :][:20]!r}. Pass it as UTF-8."
            ) from None
        try:
            return self._backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        except Exception as error:  # a vocabulary of whole words has no token for a stranger
            known = self.vocabulary()
            stranger = next((word for word in text.split() if word not in known), text)
            raise UsageError(f"The model has no token for {stranger!r:.40}. Use the words that it knows.") from error


def load_tokenizer(folder: Path, class_name: str | None = None) -> Tokenizer:
    if not any((folder / name).is_file() for name in VOCABULARY_FILES):
        return Tokenizer()
    with mock.patch.dict(os.environ, TRANSFORMERS_NO_ADVISORY_WARNINGS="1"):  # or it advises to install torch
        import transformers

    try:
        cls = getattr(transformers, class_name or "AutoTokenizer")
        return TransformersTokenizer(cls.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:  # the tokenizers library raises plain Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the tokenizer in {folder} ({reason}). Copy or download its files again."
        ) from error


def as_tokenizer(given: Any) -> Tokenizer:
    """Takes None, a tokenizer of pardec's or transformers', or the folder of one."""
    if given is None or isinstance(given, Tokenizer):
        return given or Tokenizer()
    if hasattr(given, "apply_chat_template"):
        return TransformersTokenizer(given)
    if isinstance(given, str | os.PathLike):
        loaded = load_tokenizer(Path(given).expanduser())
        if isinstance(loaded, TransformersTokenizer):
            return loaded
    raise UsageError(
        f"The tokenizer {given!r:.60} is neither one of transformers nor a folder that holds one. "
        "Give transformers.AutoTokenizer.from_pretrained(NAME)."
    )
