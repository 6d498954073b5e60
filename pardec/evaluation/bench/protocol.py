"""Spec-Bench's protocol, with the contenders taking turns so that a noisy machine harms all alike."""

import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pardec.errors import UsageError
from pardec.evaluation.bench import tasks
from pardec.evaluation.bench.contenders import REFERENCE, Contender, Record, name_of
from pardec.evaluation.bench.scorers import is_correct
from pardec.evaluation.bench.scores import scoring
from pardec.evaluation.margins import parting
from pardec.media.files import content_digest
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.quality import count_4grams, summed_loss
from pardec.runtime.settings import Settings
from pardec.text.batching import Request
from pardec.text.messages import REASONING
from pardec.text.prompts.records import Conversation
from pardec.text.tokenizer import is_token_ids

PROMPT_KEYS = ("role", "content", "tool_calls", *REASONING)  # the others are mostly bookkeeping


class Question(NamedTuple):
    number: int  # its place in the whole set
    conversation: Conversation
    holes: float | None = None  # the share of its tokens to hide, for an encoder to recover


@dataclasses.dataclass(frozen=True)
class Questions:
    """`count` prompts spread evenly over a set of `total`, since sets are often sorted by category."""

    prompts: Iterable[Conversation]
    total: int
    count: int
    turns: int | None
    holes: float | None = None
    source: str | None = None  # the kind that the model reads

    def __iter__(self) -> Iterator[Question]:
        later = None if self.turns is None else self.turns - 1
        for number, conversation in enumerate(self.prompts):
            if number * self.count % self.total < self.count:
                yield Question(number, conversation._replace(later_turns=conversation.later_turns[:later]), self.holes)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for number, each, _ in self:
            answer = str(each.fields.get("answer"))
            content: list[Any] = [number, each.opening, each.later_turns, tasks.category(each), answer]
            if not isinstance(each.opening, str) and not is_token_ids(each.opening):
                content[1] = [{key: message[key] for key in PROMPT_KEYS if key in message} for message in each.opening]
            content += [each.variables] if each.variables else []
            content += [content_digest(media) for name, media in each.media.items() if name == self.source]
            digest.update(json.dumps(content, default=str).encode())
        return f"{self.count} prompts (content {digest.hexdigest()[:8]})"


def request(model: LanguageModel, settings: Settings, question: Question, answers: Sequence[str]) -> Request:
    """Returns the turn that follows `answers`. Under `fit_context`, its answer leaves room for the later turns."""
    number, conversation, holes = question
    if holes:
        with conversation.blamed():
            return model.request(tasks.with_holes(model, conversation.opening, holes, number)[0], settings, number)
    found = _turn(model, settings, question, answers)
    later = len(conversation.later_turns) - len(answers)
    if not (later and settings.fit_context):
        return found
    room = model.context - len(_turn(model, settings, question, [*answers, *[""] * later]).tokens)
    return found if found.max_new_tokens * later < room else found._replace(max_new_tokens=room // (later + 1) or 1)


def _turn(model: LanguageModel, settings: Settings, question: Question, answers: Sequence[str]) -> Request:
    conversation = question.conversation
    with conversation.blamed(f"turn {len(answers) + 1}" if answers else ""):
        return model.request_of(conversation, settings, question.number, answers)


def check_fits(model: LanguageModel, settings: Settings, questions: Iterable[Question]) -> None:
    """Refuses, before anything runs, a conversation that would not fit if every answer reached its limit."""
    for question in questions:
        first = request(model, settings, question, ())
        later = len(question.conversation.later_turns)
        if later and not settings.fit_context:
            needed = len(request(model, settings, question, [""] * later).tokens) + (later + 1) * first.max_new_tokens
            if needed > model.context:
                raise UsageError(
                    f"{question.conversation.place}: its {later + 1} turns may take {needed} tokens, and the model's "
                    f"context is {model.context}. Add --fit_context, lower --max_new_tokens, or use --turns 1."
                )


def round_size(contenders: Sequence[Contender]) -> int:
    """Returns the fewest prompts that fill every contender's batches."""
    return math.lcm(*(contender.batch_size for contender in contenders))


def in_groups(questions: Iterable[Question], size: int) -> Iterator[list[Question]]:
    waiting = iter(questions)
    while some := list(itertools.islice(waiting, size)):
        yield some


def play_round(
    model: LanguageModel,
    settings: Settings,
    contenders: Sequence[Contender],
    questions: Sequence[Question],
    number: int,
    judge: LanguageModel | None = None,
) -> list[Record]:
    """Returns every contender's records for all turns of these questions. Who goes first moves on with each batch.

    A `judge` rates the outputs afterwards, where they may differ from plain decoding's.
    """
    records: list[Record] = []
    for size, setting in dict.fromkeys((contender.batch_size, contender.setting) for contender in contenders):
        rivals = [each for each in contenders if (each.batch_size, each.setting) == (size, setting)]
        for batch, some in enumerate(in_groups(questions, size), number * round_size(contenders) // size):
            order = np.roll(range(len(rivals)), -batch)
            played = {place: _converse(model, settings, rivals[place], some) for place in order}
            records += [record | {"batch": batch} for place in sorted(played) for record in played[place]]
    own = [record for record in records if not record["contender"].endswith(REFERENCE)]
    baseline = {_question_of(r): r for r in reversed(own) if r["contender"] == own[0]["contender"]}
    losses: dict[tuple[Any, ...], float] = {}
    for record in records:
        record["repeated_4grams"], record["all_4grams"] = count_4grams(record["token_ids"])
        asked = record["request"]
        if judge is not None and not asked.later_chunks:
            if (key := (asked.number, _text_of(asked), *record["token_ids"])) not in losses:
                losses[key] = summed_loss(judge, asked, record["token_ids"])
            record["base_loss"] = losses[key]
            record["rated_tokens"] = len(record["token_ids"])
        record["round"] = number
        record |= _compared(model, record, baseline[_question_of(record)])
    return [{name: value for name, value in record.items() if name != "request"} for record in records]


def _compared(model: LanguageModel, record: Record, expected: Record) -> Record:
    """Returns whether an output is the baseline's, and where they part if the model's logits can explain that."""
    if record["token_ids"] == expected["token_ids"]:
        return {"equals_baseline": True}
    is_same_prompt = _text_of(record["request"]) == _text_of(expected["request"])
    is_causal = model.masking.is_causal and "unmask_passes" not in record
    if not (is_causal and is_same_prompt) or record["contender"].endswith(REFERENCE):
        return {"equals_baseline": False}
    found = parting(model, record["request"], expected["token_ids"], record["token_ids"])
    return {"equals_baseline": False, "first_difference": found._asdict()}


def _question_of(record: Record) -> tuple[int, int, str]:
    return record["index"], record["turn"], name_of(record).setting


def _text_of(request: Request) -> tuple[int, ...]:
    return (*request.source_tokens, *request.tokens)


def _converse(
    model: LanguageModel, settings: Settings, contender: Contender, questions: Sequence[Question]
) -> list[Record]:
    """Returns one contender's records. A later turn follows its own earlier answers, and is prefilled afresh."""
    model = getattr(contender, "model", model)  # a reference has its own tokenizer
    records = []
    answers = {question.number: list[str]() for question in questions}
    for turn in range(1 + max(len(question.conversation.later_turns) for question in questions)):
        asked = [question for question in questions if turn <= len(question.conversation.later_turns)]
        requests = [request(model, settings, question, answers[question.number]) for question in asked]
        for (number, conversation, holes), row, result in zip(asked, requests, contender.run(requests), strict=True):
            answers[number].append(result["text"])
            place = {
                "contender": contender.label,
                "batch_size": contender.batch_size,
                **({"setting": contender.setting} if contender.setting else {}),
                "index": number,
                **conversation.own_id(),
                "turn": turn + 1,
            }
            correct: float | None = None if turn else is_correct(conversation, result["text"])
            if holes:
                hidden = tasks.with_holes(model, conversation.opening, holes, number)[1]
                correct = np.mean(np.equal(hidden, result["token_ids"])).item()
            scored = {} if turn else scoring(conversation, is_heard=model.masking.source == "audio")
            task = {"category": tasks.category(conversation), "correct": correct, **scored}
            records.append(place | result | task | {"request": row})
    return records
