"""Tasks on lists, with exact scoring (after ParallelBench, arXiv 2510.04767).

In copy, reverse and sort the prompt fixes every token. In shuffle and replace, the tokens depend on each other.
"""

import random
import re

TASKS = ("copy", "reverse", "sort", "shuffle", "replace")
SYMBOLS = 50
SHORTEST = 8
LONGEST = 24
REPLACEMENT = "x"


def problem(task: str, rng: random.Random, for_training: bool = False) -> dict[str, str]:
    """Training also has shorter lists, on which a small model finds the rule much sooner."""
    items = [str(item) for item in rng.sample(range(SYMBOLS), rng.randint(2 if for_training else SHORTEST, LONGEST))]
    answer = rng.sample(items, len(items)) if task == "shuffle" else _arranged(task, items)
    if task == "replace":
        answer[rng.randrange(len(items))] = REPLACEMENT
    return {"prompt": f"{task} {' '.join(items)} =", "answer": " ".join(answer), "category": task}


def is_right(prompt: str, text: str) -> bool | None:
    """Returns whether the text solves the task, or None for another prompt. The given order is a shuffle too."""
    if not (found := re.fullmatch(rf"({'|'.join(TASKS)})((?: [0-9]{{1,2}})+) =", prompt)):
        return None
    task = found[1]
    items = found[2].split()
    answer = text.split()
    if task == "shuffle":
        return sorted(answer) == sorted(items)
    if task == "replace":
        return len(answer) == len(items) and [a for a, b in zip(answer, items, strict=True) if a != b] == [REPLACEMENT]
    return answer == _arranged(task, items)


def _arranged(task: str, items: list[str]) -> list[str]:
    return sorted(items, key=int) if task == "sort" else items[:: -1 if task == "reverse" else 1]
