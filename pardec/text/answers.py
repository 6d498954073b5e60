"""Finds the tokens of a chat that the assistant wrote, which are those that training learns."""

import itertools
import operator
from collections.abc import Callable, Sequence

from pardec.text.messages import Chat, text_of
from pardec.text.rendering import MARK, Renderer, with_content

CLOSING_TOKENS = 3  # a turn's end token comes within this many after its content


def mark_answers(
    chat: Chat, render: Renderer, tokenize: Callable[[str], list[int]], end_tokens: Sequence[int], end_text: str
) -> tuple[list[int], list[bool]]:
    """Returns the tokens of a chat that ends with an answer, and which of them belong to an assistant's turn.

    A turn includes its reasoning, its tool calls and its end token. One with OpenAI's `weight: 0` is left out.
    """
    opening = render(chat[:-1], add_generation_prompt=True)
    text = _answered(chat, opening, render(chat), end_text)
    tokens = tokenize(text)
    is_answer = [False] * len(tokens)
    for turn in range(1, len(chat)):
        if chat[turn]["role"] != "assistant" or chat[turn].get("weight") == 0:
            continue
        before = render(chat[:turn], add_generation_prompt=True)
        after = text if turn == len(chat) - 1 else render(chat[: turn + 1])
        if text.startswith(after) and after.startswith(before):
            start = len(tokenize(before))
            stop = len(tokenize(after))
        else:  # the template writes a turn otherwise once more follow, so it shows only by what changes without it
            without = render(with_content(chat[:-1], turn, MARK), add_generation_prompt=True)
            start, stop = _differing(tokenize(opening), tokenize(without))
            closing = range(stop, min(stop + CLOSING_TOKENS, len(tokens)))
            stop = next((index + 1 for index in closing if tokens[index] in end_tokens), stop)
        for index in range(start, min(stop, len(tokens))):
            is_answer[index] = True
            if tokens[index] in end_tokens:  # what a template adds after it is never generated
                break
    return tokens, is_answer


def _answered(chat: Chat, opening: str, whole: str, end_text: str) -> str:
    """The last turn starts as in decoding, which some templates write otherwise than a finished turn."""
    if whole.startswith(opening) or "tool_calls" in chat[-1]:
        return whole
    shared = _shared_start(opening, whole)
    return opening + text_of(chat[-1]).removeprefix(opening[shared:]) + end_text


def _differing(tokens: list[int], other: list[int]) -> tuple[int, int]:
    """Returns the bounds of what is left of `tokens` without the start and the end that it shares with `other`."""
    start = _shared_start(tokens, other)
    shared_end = _shared_start(tokens[start:][::-1], other[start:][::-1])
    return start, len(tokens) - shared_end


def _shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
