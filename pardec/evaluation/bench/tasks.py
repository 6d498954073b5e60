"""What a prompt set's own fields say about a prompt: its category and its right answer."""

import re
from decimal import Decimal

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


def is_correct(conversation: Conversation, text: str) -> bool | None:
    """None unless the record has an answer in GSM8K's form."""
    answer = conversation.fields.get("answer")
    expected = final_number(answer) if isinstance(answer, str) and "#### " in answer else None
    return None if expected is None else final_number(text) == expected
