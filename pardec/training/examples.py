"""Reads training data, and turns it into tokens with the assistant's marked."""

import collections
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pardec.errors import UsageError
from pardec.media.files import content_digest
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.settings import Settings
from pardec.system.notices import Notices
from pardec.text.chat_format import ChatFormat
from pardec.text.messages import as_chat, text_of
from pardec.text.prompts.data_sets import DATA_SET_OPTIONS, DataSet, is_data_set
from pardec.text.prompts.fields import ANSWERS
from pardec.text.prompts.files import FILE_OPTIONS, PromptFile
from pardec.text.prompts.made_up import MadeUp, is_made_up
from pardec.text.prompts.records import Conversation, RecordReader
from pardec.text.prompts.sources import READING_OPTIONS, applicable
from pardec.text.tokenizer import Tokenizer
from pardec.training.features import Example, SourcedExample, Unprepared

GSM8K = "openai/gsm8k"
HOPELESS = 1000  # records skipped before the first example, after which the rest is not read
TOO_LONG = "whose answer would not fit --config.max_length, or the model's context"

log = logging.getLogger(__name__)


def read_examples(config: ConfigDict, model: LanguageModel) -> list[Unprepared]:
    """Returns the first `config.examples` examples of the data that have something to learn."""
    try:
        return _read(config, model)
    except UsageError as error:  # the readers name decode's flags
        message = str(error).replace("--noquotes", "--quotes=false")
        raise UsageError(re.sub(rf"--({'|'.join(READING_OPTIONS)})\b", r"--config.\1", message)) from None


def _read(config: ConfigDict, model: LanguageModel) -> list[Unprepared]:
    examples: list[Unprepared] = []
    skipped: collections.Counter[str] = collections.Counter()
    timeless = model.tokenizer.timeless()  # or the examples would change at midnight
    chat_format = ChatFormat.of(config.system, config.chat_template, config.template_kwargs)
    timeless.formatted(chat_format).check_turns_end(model.end_tokens)
    length = min(config.max_length, model.context)
    unreadable = None
    notices = Notices(__name__)
    for reader, place, record in _mixed_records(config):
        try:
            conversation = reader.read(place, record)
            tokenizer = timeless.formatted(chat_format.with_variables(conversation.variables))
            with conversation.blamed():
                conversation = conversation.as_read_by(model.masking.source, notices)
                found: Unprepared | str
                if model.masking.source:
                    found = _with_source(conversation, model, config, length)
                elif config.answers == "generated":
                    found = _prompt(conversation, tokenizer, length - config.max_new_tokens)
                else:
                    found = _answered(conversation, tokenizer, model.end_tokens, length)
        except UsageError as error:
            unreadable = unreadable or error
            found = f"that cannot be read (first {unreadable})"
        if not isinstance(found, str):
            examples.append(found)
        else:
            skipped[found] += 1
        if len(examples) == config.examples or (not examples and skipped.total() == HOPELESS):
            break
    if unreadable and not examples and len(skipped) == 1:
        raise unreadable
    reasons = "; ".join(f"{count} {reason}" for reason, count in skipped.items())
    if len(examples) <= config.held_out:
        remedy = f"Skipped: {reasons}." if skipped else "Give more data, or lower --config.held_out."
        raise UsageError(f"{config.data} gives {len(examples)} examples, and {config.held_out} are held out. {remedy}")
    log.info("%d examples, of which %d are held out.", len(examples), config.held_out)
    if skipped:
        log.warning("Skipped: %s.", reasons)
    return examples


def _mixed_records(config: ConfigDict) -> Iterator[tuple[RecordReader, str, Any]]:
    """Yields a record of each source in turn. A file's own name may hold a plus."""
    names = [config.data] if os.path.exists(os.path.expanduser(config.data)) else config.data.split("+")
    if not all(names) or len(set(names)) < len(names):
        raise UsageError(f"The data {config.data!r} has an empty or a repeated name. Name each source once, as in A+B.")
    usable = {
        name: () if is_made_up(name) else DATA_SET_OPTIONS if is_data_set(name) else FILE_OPTIONS for name in names
    }
    given = {option: config[option] for option in READING_OPTIONS}
    options = applicable(given, config.data, tuple(itertools.chain(*usable.values())))

    def of_source(name: str) -> Iterator[tuple[RecordReader, str, Any]]:
        own = {option: value for option, value in options.items() if option in usable[name]}
        reader = RecordReader(own.get("field"), Path(os.path.expanduser(name)).parent)
        return ((reader, place, record) for place, record in _records(name, own))

    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(of_source, names))))


def _records(name: str, options: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    if is_made_up(name):
        return MadeUp(name).for_training()
    if not is_data_set(name):
        return PromptFile(Path(os.path.expanduser(name)), **options).records()
    try:
        subset = options.get("subset") or ("main" if name == GSM8K else None)
        return DataSet(
            os.path.expanduser(name), **options | {"subset": subset, "split": options.get("split") or "train"}
        ).records()
    except UsageError as error:
        raise UsageError(f"{error} --config.data=FILE reads JSON Lines, JSON, CSV, Parquet, .xlsx or text.") from None


def _prompt(conversation: Conversation, tokenizer: Tokenizer, room: int) -> Example | str:
    """Returns a prompt that awaits its answer, or the reason for skipping it."""
    tokens = tokenizer.encode(conversation.prompt(), raw=False)
    if not 0 < len(tokens) <= room:
        return TOO_LONG
    return Example(np.array(tokens, np.int32), np.zeros(len(tokens), bool))


def _with_source(conversation: Conversation, model: LanguageModel, config: ConfigDict, length: int) -> Unprepared | str:
    """Returns the decoder's prompt with any given answer and its end token, or the reason for skipping it."""
    chat = {name: config[name] for name in ("system", "chat_template", "template_kwargs")}
    settings = Settings(max_new_tokens=1, image_size=config.image_size, **chat)
    request = model.request_of(conversation, settings)
    if request.later_chunks:
        return "whose sound is longer than one window"
    answer: list[int] = []
    if config.answers == "given":
        if (text := conversation.answer(is_heard=model.masking.source == "audio")) is None:
            return f"with no {'/'.join(ANSWERS)}, which --config.answers=generated would write"
        answer = [*model.tokenizer.encode_reply(text, model.masking.source == "text"), model.end_tokens[0]]
        forced = model.checkpoint.generation.get("forced_bos_token_id") if model.checkpoint else None
        answer = answer if forced is None else [forced, *answer]
    tokens = np.array([*request.tokens, *answer], np.int32)
    if len(tokens) + (0 if answer else config.max_new_tokens) > length:
        return TOO_LONG
    is_answer = np.arange(len(tokens)) >= len(request.tokens)
    digest = repr((request.source_tokens, [*map(content_digest, conversation.media.values())], config.image_size))
    return SourcedExample(tokens, is_answer, lambda: model.request_of(conversation, settings).source, digest)


def _answered(conversation: Conversation, tokenizer: Tokenizer, ends: Sequence[int], length: int) -> Example | str:
    """Returns a chat with its given answers, cut to `length`, or the reason for skipping it."""
    answer = conversation.answer()
    replies = [reply for reply in conversation.replies if text_of(reply) or "tool_calls" in reply]
    if answer and not replies:
        replies = [{"role": "assistant", "content": answer}]
    chat = as_chat(conversation.opening) + replies
    while chat and chat[-1]["role"] != "assistant":
        chat.pop()
    if len(chat) < 2:
        return f"with no assistant's message or {'/'.join(ANSWERS)}, which --config.answers=generated would write"
    if conversation.is_chat and not tokenizer.templates(raw=False):
        tokenizer.encode(chat, raw=False)  # for its warning
    tokens, is_answer = tokenizer.encode_answered(chat, ends)
    if not any(is_answer[2:length]):
        return "with no token of an answer within --config.max_length"
    end = np.flatnonzero(is_answer[:length])[-1] + 1
    return Example(np.array(tokens[:end], np.int32), np.array(is_answer[:end]))
