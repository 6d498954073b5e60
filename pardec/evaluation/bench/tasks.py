"""What a prompt is as a task: its category, and the holes that an encoder fills."""

import numpy as np

from pardec.errors import UsageError
from pardec.runtime.language_model import LanguageModel
from pardec.text.messages import Chat
from pardec.text.prompts import lists
from pardec.text.prompts.records import Conversation

# Spec-Bench reports these, its two-turn conversations, as one task.
MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


def category(conversation: Conversation) -> str | None:
    name = conversation.fields.get("category")
    if name in (None, ""):
        return None
    return "mt_bench" if str(name) in MT_BENCH and "question_id" in conversation.fields else str(name).strip()


def is_list_task(conversation: Conversation) -> bool:
    return lists.is_right(str(conversation.opening), "") is not None


def with_holes(model: LanguageModel, prompt: str | Chat, share: float, seed: int) -> tuple[list[int], list[int]]:
    """Returns the prompt's tokens with that share masked, at least one, and what the masks hide."""
    tokens = np.array(model.tokenizer.encode(prompt, raw=True))
    if model.masking.token in tokens:
        raise UsageError("The prompt has masks of its own, for which no answer is known. Leave out --holes.")
    places = np.flatnonzero(~np.isin(tokens, model.tokenizer.frame()))
    chosen = np.sort(np.random.default_rng(seed).permutation(places)[: max(1, round(share * len(places)))])
    hidden = tokens[chosen].tolist()
    tokens[chosen] = model.masking.token
    return tokens.tolist(), hidden
