"""Prompts to token ids and back, exactly as transformers does it."""

import copy
import json
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from unittest import mock

from pardec.errors import UsageError, first_line
from pardec.system.notices import Notices
from pardec.text.answers import CLOSING_TOKENS, mark_answers
from pardec.text.chat_format import ChatFormat
from pardec.text.messages import ROLES, Chat, as_chat, text_of, to_message
from pardec.text.rendering import MARK, Images, Renderer

Prompt = str | Chat | Sequence[int]

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def is_token_ids(prompt: Any) -> bool:
    return not isinstance(prompt, str | bytes) and all(isinstance(token, numbers.Integral) for token in prompt)


class Tokenizer:
    """The base of all tokenizers. By itself it serves a model without one: text is then token ids, written out."""

    end_token: int | None = None  # the one that the tokenizer's own files name
    start_token: int | None = None
    backend: Any = None  # transformers' own tokenizer

    def formatted(self, format: ChatFormat) -> Self:
        """Returns a tokenizer that writes chats in that format."""
        return self

    def with_images(self, placeholder: str, texts: Sequence[str]) -> Self:
        """Returns a tokenizer that puts these texts, one for each image, in place of the template's placeholder."""
        return self

    def check_turns_end(self, end_tokens: Sequence[int]) -> None:
        """Warns if the chat template closes an answer with none of these."""

    def templates(self, raw: bool) -> bool:
        """Returns whether text prompts go through a chat template."""
        return False

    def timeless(self) -> Self:
        """Returns a tokenizer whose chat template writes a fixed date in place of today's."""
        return self

    def vocabulary(self) -> dict[str, int]:
        return {}

    def piece(self, token: int) -> str | None:
        return next((piece for piece, each in self.vocabulary().items() if each == token), None)

    def first_difference(self, other: "Tokenizer") -> int | None:
        """Returns an id on which the two disagree. Either may have ids that the other leaves unused, such as a mask."""
        theirs = other.vocabulary()
        pieces = {token: piece for piece, token in theirs.items()}
        ours = self.vocabulary().items()
        return min((n for piece, n in ours if pieces.get(n, piece) != piece or theirs.get(piece, n) != n), default=None)

    def frame(self) -> list[int]:
        """Returns the special tokens that it puts around any text."""
        return []

    def encode(self, prompt: str | Chat, raw: bool) -> list[int]:
        raise UsageError(
            "This model has no tokenizer.json. Copy its tokenizer's files into its folder, "
            "give pardec.wrap a tokenizer=, or pass token ids."
        )

    def encode_bare(self, text: str) -> list[int]:
        """Returns the tokens of a part of an answer, without chat template or frame."""
        return self.encode(text, raw=True)

    def encode_reply(self, text: str, is_target: bool) -> list[int]:
        """Returns the tokens of a whole answer: a translation's target side, or words that follow a prompt."""
        return self.encode_bare(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(f"<{token}>" for token in tokens)

    def text_within(self, token: int) -> str:
        """Returns a token's text after another token, since some tokenizers drop a first token's space."""
        neighbour = self.end_token or 0
        return self.decode([neighbour, token])[len(self.decode([neighbour])) :]

    def render(self, chat: Chat) -> str:
        """Returns a chat as the template writes it, open for the assistant to begin or to go on."""
        raise UsageError("This model has no tokenizer, and so no chat template. Pass token ids.")

    def encode_answered(self, chat: Chat, end_tokens: Sequence[int]) -> tuple[list[int], list[bool]]:
        """Returns the tokens of a chat that ends with an answer, and which of them the assistant wrote."""
        return self.encode(chat, raw=False), []


class TransformersTokenizer(Tokenizer):
    def __init__(self, backend: Any):
        self.backend = backend
        self._format = ChatFormat()
        self._is_timeless = False
        self._images: Images | None = None
        self._notices = Notices(__name__)  # shared with all its copies
        self._checked: set[tuple[Any, ...]] = set()
        self.end_token = backend.eos_token_id
        self.start_token = backend.bos_token_id

    def formatted(self, format: ChatFormat) -> Self:
        other = copy.copy(self)
        other._format = format
        return other

    def with_images(self, placeholder: str, texts: Sequence[str]) -> Self:
        other = copy.copy(self)
        other._images = Images(placeholder, texts)
        return other

    def timeless(self) -> Self:
        other = copy.copy(self)
        other._is_timeless = True
        return other

    def templates(self, raw: bool) -> bool:
        return bool(self._format.template or self.backend.chat_template) and not raw

    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    def frame(self) -> list[int]:
        return self._tokenize("", add_special_tokens=True)

    def encode(self, prompt: str | Chat, raw: bool) -> list[int]:
        """A chat that ends with the assistant's message is left open there, for the model to continue."""
        chat = self._chat(prompt)
        if not self.templates(raw):
            if len(chat) > 1 or not (raw or isinstance(prompt, str)):
                self._notices.warn(
                    f"{'raw leaves out the' if raw else 'The model has no'} chat template, so a chat is read as plain "
                    "text without its roles. For a chat model that comes without one, give --chat_template."
                )
            text = "".join(self._as_plain_text(chat))
            text = self._images.expanded(self._images.before(text)) if self._images else text
            return self._tokenize(text, add_special_tokens=True)
        return self._tokenize_chat(self._rendered(chat))

    def render(self, chat: Chat) -> str:
        if not self.templates(raw=False):
            raise UsageError("This model has no chat template. Give it one as chat_template.")
        return self._rendered(self._chat(chat))

    def _rendered(self, chat: Chat) -> str:
        ending = "continue_final_message" if chat[-1]["role"] == "assistant" else "add_generation_prompt"
        return self._renderer(chat)(chat, **{ending: True})

    def encode_bare(self, text: str) -> list[int]:
        return self._tokenize(text, add_special_tokens=False)

    def encode_reply(self, text: str, is_target: bool) -> list[int]:
        if is_target:
            return self.backend(text_target=text, add_special_tokens=False, verbose=False)["input_ids"]
        return self.encode_bare(f" {text.strip()}")

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens), clean_up_tokenization_spaces=False)

    def encode_answered(self, chat: Chat, end_tokens: Sequence[int]) -> tuple[list[int], list[bool]]:
        chat = self._chat(chat)
        if self.templates(raw=False):
            end_text = self.decode(end_tokens[:1])
            return mark_answers(chat, self._renderer(chat), self._tokenize_chat, end_tokens, end_text)
        tokens: list[int] = []
        is_answer: list[bool] = []
        for message, text in zip(chat, self._as_plain_text(chat), strict=True):
            is_assistants = message["role"] == "assistant"
            added = self._tokenize(text, add_special_tokens=not tokens) + list(end_tokens[:1]) * is_assistants
            tokens += added
            is_answer += [is_assistants and message.get("weight") != 0] * len(added)
        return tokens, is_answer

    def check_turns_end(self, end_tokens: Sequence[int]) -> None:
        if (key := (self._format.template, *end_tokens)) in self._checked or not self.templates(raw=False):
            return
        self._checked.add(key)
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": MARK}]
        render = Renderer(self.backend, self._format, images=self._images and self._images.none())
        try:
            closing = render(chat).rpartition(MARK)[2]
            tokens = self.encode_bare(closing)[:CLOSING_TOKENS]
        except UsageError:  # it takes no such chat, so nothing is known
            return
        if not set(tokens) & set(end_tokens):
            self._notices.warn(
                f"The chat template closes an answer with {closing!r:.40}, which is no end token of this model, so "
                "outputs may run on. If it is a base model, add --raw; otherwise --stop ends them."
            )

    def _chat(self, prompt: str | Chat) -> Chat:
        chat = [to_message(message) for message in as_chat(prompt)]
        system = self._format.system
        if system is None:
            return chat
        if chat[0]["role"] in ("system", "developer"):
            self._notices.warn("A prompt has a system message of its own, which it keeps in place of --system.")
            return chat
        return [{"role": "system", "content": system}, *chat]

    def _renderer(self, chat: Chat) -> Renderer:
        renderer = Renderer(self.backend, self._format, self._is_timeless, self._images)
        for lost in renderer.losses(chat):
            self._notices.warn(f"The chat template leaves out {lost}. To use another, give --chat_template.")
        return renderer

    def _as_plain_text(self, chat: Chat) -> list[str]:
        """Returns each message's text. An answer follows its question directly, as a base model writes it."""
        if role := next((message["role"] for message in chat if message["role"] not in ROLES), None):
            raise UsageError(f"The role {role!r:.40} is unknown. Use one of {', '.join(ROLES)}.")
        for lost in [*self._format.variables, *("tool_calls" for message in chat if "tool_calls" in message)]:
            self._notices.warn(f"Without a chat template, {lost} is left out of the prompt.")
        gaps = ("\n\n" if turn and message["role"] != "assistant" else "" for turn, message in enumerate(chat))
        return [gap + text_of(message) for gap, message in zip(gaps, chat, strict=True)]

    def _tokenize_chat(self, text: str) -> list[int]:
        return self._tokenize(text, add_special_tokens=self._format.adds_start_token)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"The prompt is not valid Unicode near {text[error.start :][:20]!r}. Pass it as UTF-8."
            ) from None
        try:
            return self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        except Exception as error:  # a vocabulary of whole words has no token for an unknown one
            known = self.vocabulary()
            missing = next((word for word in text.split() if word not in known), text)
            raise UsageError(f"The model has no token for {missing!r:.40}. Use the words that it knows.") from error


def load_tokenizer(folder: Path, class_name: str | None = None) -> Tokenizer:
    if not any((folder / name).is_file() for name in VOCABULARY_FILES):
        return Tokenizer()
    with mock.patch.dict(os.environ, TRANSFORMERS_NO_ADVISORY_WARNINGS="1"):  # or it advises to install torch
        import transformers

    try:
        name = class_name or ("PreTrainedTokenizerFast" if _is_byte_level_llama(folder) else "AutoTokenizer")
        # Mistral's own library, which transformers would prefer, has no Jinja template.
        options = {"mistral_format": False} if name == "AutoTokenizer" else {}
        backend = getattr(transformers, name).from_pretrained(folder, trust_remote_code=False, **options)
        return TransformersTokenizer(backend)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UsageError(
            f"Cannot load the tokenizer in {folder} ({first_line(error)}). Copy or download its files again."
        ) from error


def _is_byte_level_llama(folder: Path) -> bool:
    """Some versions of transformers rebuild whatever is declared as Llama's like SentencePiece, and lose its spaces."""
    settings = folder / "tokenizer_config.json"
    vocabulary = folder / "tokenizer.json"
    if not (settings.is_file() and vocabulary.is_file()):
        return False
    is_llama = str(json.loads(settings.read_bytes()).get("tokenizer_class")).startswith("Llama")
    return is_llama and "ByteLevel" in str(json.loads(vocabulary.read_bytes()).get("decoder"))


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
