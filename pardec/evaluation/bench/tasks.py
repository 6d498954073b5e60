"""What a prompt set's own fields say about a prompt: its category and its right answer."""

import re
from decimal import Decimal

import numpy as np

from pardec.errors import UsageError
from pardec.runtime.language_model import LanguageModel
from pardec.text.messages import Chat
from pardec.text.prompts import lists
from pardec.text.prompts.records import Conversation

# Spec-Bench reports these, its two-turn conversations, as one task.
MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
NUMBER = r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
MARKED = rf"#### \$?({NUMBER})[ .]*$"  # alone at a line's end, unlike a Markdown heading's number


def category(conversation: Conversation) -> str | None:
    name = conversation.fields.get("category")
    if name in (None, ""):
        return None
    return "mt_bench" if str(name) in MT_BENCH and "question_id" in conversation.fields else str(name).strip()


def final_number(text: str) -> Decimal | None:
    """The number after GSM8K's #### mark, or else the last one."""
    numbers = re.findall(MARKED, text, re.MULTILINE)[:1] or re.findall(NUMBER, text)
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None


def is_list_task(conversation: Conversation) -> bool:
    return lists.is_right(str(conversation.opening), "") is not None


def with_holes(model: LanguageModel, prompt: str | Chat, share: float, seed: int) -> tuple[list[int], list[int]]:
    """The prompt's tokens with that share masked, at least one, and what the masks hide."""
    tokens = np.array(model.tokenizer.encode(prompt, raw=True))
    if model.masking.token in tokens:
        raise UsageError("The prompt has masks of its own, for which no answer is known. Leave out --holes.")
    places = np.flatnonzero(~np.isin(tokens, model.tokenizer.frame()))
    chosen = np.sort(np.random.default_rng(seed).permutation(places)[: max(1, round(share * len(places)))])
    hidden = tokens[chosen].tolist()
    tokens[chosen] = model.masking.token
    return tokens.tolist(), hidden


def is_correct(conversation: Conversation, text: str) -> bool | None:
    """None unless it is a list task, or the record has an answer in GSM8K's form."""
    if is_list_task(conversation):
        return lists.is_right(str(conversation.opening), text)
    answer = conversation.answer() if "answer" not in conversation.fields else conversation.fields["answer"]
    expected = final_number(answer) if isinstance(answer, str) and "#### " in answer else None
    return None if expected is None else final_number(text) == expected
