"""Makes the request of a model that has an encoder: from a source text, a sound, or a prompt with images."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pardec.core.row import HOLE
from pardec.errors import UsageError, unknown
from pardec.media.audio import Spectrograms
from pardec.media.images import PLACEHOLDER, Tiler
from pardec.models.checkpoint import Checkpoint
from pardec.models.encoders.encoder import Source
from pardec.runtime.settings import Settings
from pardec.text.batching import Request
from pardec.text.messages import as_chat, text_of, to_message
from pardec.text.tokenizer import Prompt, Tokenizer, is_token_ids

Tokenize = Callable[[Prompt, Tokenizer], tuple[list[int], bool]]  # also says whether the output opens a chat's turn


def source_of(inputs: np.ndarray, languages: np.ndarray | None = None) -> Source:
    parts: Any = inputs, np.int32(len(inputs)), languages
    return Source(*parts)


class SourceReader:
    """Returns requests that lack only their number and their limit."""

    def __init__(self, checkpoint: Checkpoint):
        self.checkpoint = checkpoint
        self.encoder: Any = checkpoint.config.encoder

    def __call__(self, prompt: Prompt, tokenizer: Tokenizer, settings: Settings, tokenize: Tokenize) -> Request:
        raise NotImplementedError

    @staticmethod
    def of(checkpoint: Checkpoint | None) -> "SourceReader | None":
        readers = {"text": TextReader, "audio": AudioReader, "image": ImageReader}
        return readers[kind](checkpoint) if checkpoint and (kind := checkpoint.masking.source) else None

    def _opening(self, tokens: Sequence[int], source: Source) -> Request:
        """Returns an encoder-decoder's request, whose text leaves out the tokens that only frame it."""
        fields = self.checkpoint.generation
        unwritten = tuple(fields[name] for name in ("bos_token_id", "pad_token_id") if name in fields)
        return Request(0, tokens, 0, opens_turn=True, source=source, unwritten=unwritten)


class TextReader(SourceReader):
    """The prompt is the source, and the decoder begins with its start token."""

    def __call__(self, prompt: Prompt, tokenizer: Tokenizer, settings: Settings, tokenize: Tokenize) -> Request:
        tokens, _ = tokenize(prompt, tokenizer)
        context = self.encoder.body.context
        if len(tokens) > context and not settings.truncate:
            raise UsageError(
                f"The prompt has {len(tokens)} tokens and the encoder's context is {context}. "
                "Shorten the prompt, or set truncate to cut off its end."
            )
        if len(tokens) > context:
            closing = tokens[-1:] if tokens[-1] in self.checkpoint.end_tokens else []
            tokens = tokens[: context - len(closing)] + closing
        start = self.checkpoint.generation["decoder_start_token_id"]
        return self._opening([start], source_of(np.array(tokens, np.int32)))


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """A window of sound, whose spectrogram is computed when its turn comes."""

    samples: np.ndarray
    to_source: Callable[[np.ndarray], Source] = dataclasses.field(repr=False)  # hosts compare requests by their repr

    def __call__(self) -> Source:
        return self.to_source(self.samples)


class AudioReader(SourceReader):
    """The decoder begins with Whisper's task prefix. A prompt stands before that, as the text that came earlier."""

    @functools.cached_property
    def _spectrograms(self) -> Spectrograms:
        return Spectrograms(self.checkpoint.folder_with("preprocessor_config.json"))

    def __call__(self, prompt: Prompt, tokenizer: Tokenizer, settings: Settings, tokenize: Tokenize) -> Request:
        if settings.audio is None:
            raise UsageError("This model transcribes sound. Give --audio FILE, audio= in Python, or a record's audio.")
        tokens = [*self._earlier_text(prompt, tokenizer, tokenize), *self._task_prefix(settings)]
        first, *later = (_Chunk(each, self._source) for each in self._spectrograms.windows(settings.audio))
        if later and settings.stop:
            raise UsageError(
                "A long sound is transcribed in chunks, and a stop string would end only one. Leave it out."
            )
        language_at = len(tokens) - 3 if self._languages else None
        return self._opening(tokens, first())._replace(later_chunks=tuple(later), language_at=language_at)

    @property
    def _languages(self) -> Mapping[str, int]:
        fields = self.checkpoint.generation
        return fields.get("lang_to_id", {}) if fields.get("is_multilingual", True) else {}

    def _source(self, window: np.ndarray) -> Source:
        frames = self._spectrograms(window)
        if frames.shape != (expected := self.encoder.blank().inputs.shape):
            raise UsageError(
                f"preprocessor_config.json gives spectrograms of {list(frames.shape)}, and the model takes "
                f"{list(expected)}. Copy the model's own."
            )
        return source_of(frames, np.array(sorted(self._languages.values()), np.int32) if self._languages else None)

    def _earlier_text(self, prompt: Any, tokenizer: Tokenizer, tokenize: Tokenize) -> list[int]:
        if isinstance(prompt, str) or not is_token_ids(prompt):
            text = " ".join(text_of(to_message(message)) for message in as_chat(prompt)).strip()
            prompt = tokenizer.encode_bare(f" {text}") if text else []
        return [self._field("prev_sot_token_id"), *tokenize(prompt, tokenizer)[0]] if len(prompt) else []

    def _task_prefix(self, settings: Settings) -> list[int]:
        fields = self.checkpoint.generation
        start = fields["decoder_start_token_id"]
        no_timestamps = self._field("no_timestamps_token_id")
        if not self._languages:
            if settings.language not in (None, "en", "english") or settings.task not in (None, "transcribe"):
                raise UsageError("This model only transcribes English. Leave out language and task.")
            return [start, no_timestamps]
        language = settings.language or fields.get("language")
        task = settings.task or fields.get("task")
        # Older checkpoints name their defaults by position.
        forced = {} if language or task else dict(fields.get("forced_decoder_ids", ()))
        tasks = self._field("task_to_id")
        if task is not None and task not in tasks:
            raise unknown("task", task, tasks)
        language_token = self._language_token(language) if language else forced.get(1) or HOLE
        task_token = tasks[task] if task else forced.get(2) or tasks["transcribe"]
        return [start, language_token, task_token, no_timestamps]

    def _language_token(self, language: str) -> int:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        codes = {name.strip("<|>"): token for name, token in self._languages.items()}
        spelled = language.lower().strip("<|>")
        if (code := TO_LANGUAGE_CODE.get(spelled, spelled)) not in codes:
            raise unknown("language", language, codes)
        return codes[code]

    def _field(self, name: str) -> Any:
        if name not in self.checkpoint.generation:
            raise UsageError(
                f"The generation config of {self.checkpoint.files.name} has no {name}. "
                "Copy generation_config.json from the Whisper model that it was tuned from."
            )
        return self.checkpoint.generation[name]


class ImageReader(SourceReader):
    """Images stand before the user's first text, unless the prompt has a placeholder for each."""

    @functools.cached_property
    def _tiler(self) -> Tiler:
        return Tiler(self.checkpoint.folder_with("preprocessor_config.json"), self.encoder.tokens_per_tile)

    def __call__(self, prompt: Prompt, tokenizer: Tokenizer, settings: Settings, tokenize: Tokenize) -> Request:
        if not settings.images:
            tokens, opens_turn = tokenize(prompt, tokenizer.with_images(PLACEHOLDER, ()))
            return Request(0, tokens, 0, opens_turn=opens_turn)
        tiles, texts = self._tiler(settings.images, settings.image_size)
        tokens, opens_turn = tokenize(prompt, tokenizer.with_images(PLACEHOLDER, texts))
        found = tokens.count(self.encoder.image_token)
        needed = len(tiles) * self.encoder.tokens_per_tile
        if found != needed:
            raise UsageError(
                f"The prompt has {found} image tokens, and its images need {needed}. "
                "Give the prompt as text, with a chat template that writes images."
            )
        return Request(0, tokens, 0, opens_turn=opens_turn, source=source_of(tiles))
