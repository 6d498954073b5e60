"""The built-in sets, `sums`, `lists` and `digits`: fixed cases to test on, and endless others to train on."""

import dataclasses
import functools
import itertools
import os
import random
from collections.abc import Callable, Iterator

from pardec.errors import unknown
from pardec.text.prompts import digits, lists, sums
from pardec.text.prompts.records import Conversation, to_conversation

Record = dict[str, str]
Problem = Callable[[random.Random, bool], Record]
CASES = 500  # of each task
SETS: dict[str, dict[str, Problem]] = {
    "sums": {"sums": sums.problem},
    "lists": {task: functools.partial(lists.problem, task) for task in lists.TASKS},
    "digits": {"digits": digits.problem},
}


def is_made_up(spec: str) -> bool:
    """A file of that name comes first."""
    return spec.partition(":")[0] in SETS and not os.path.exists(spec)


def is_right(prompt: str, text: str) -> bool | None:
    """Scores an output by the rule of its list task or by the digits' classifier. None for any other prompt."""
    verdict = lists.is_right(prompt, text)
    return digits.is_right(prompt, text) if verdict is None else verdict


@dataclasses.dataclass(frozen=True)
class MadeUp:
    spec: str  # NAME, or NAME:task,task

    def __iter__(self) -> Iterator[Conversation]:
        for task, problem in self._tasks():
            for number, record in enumerate(_cases(task, problem), 1):
                yield to_conversation(record, None, f"{task} {number}")

    def for_training(self) -> Iterator[tuple[str, Record]]:
        """Yields records after their places: always the same, and none of the test cases.

        A task named twice comes twice. The digits have only ten prompts, which they share with their tests.
        """
        tasks = self._tasks()
        rng = random.Random(0)
        unseen = {_prompt(record) for task in tasks for record in _cases(*task) if task[0] != "digits"}
        for number, (task, problem) in enumerate(itertools.cycle(tasks), 1):
            if _prompt(record := problem(rng, True)) not in unseen:
                yield f"{task} {number}", record

    def _tasks(self) -> list[tuple[str, Problem]]:
        name, _, chosen = self.spec.partition(":")
        tasks = chosen.split(",") if chosen else list(SETS[name])
        for task in tasks:
            if task not in SETS[name]:
                raise unknown(f"task of {name}", task, SETS[name])
        return [(task, SETS[name][task]) for task in tasks]


def _cases(task: str, problem: Problem) -> list[Record]:
    rng = random.Random(f"test {task}")
    return [problem(rng, False) for _ in range(CASES)]


def _prompt(record: Record) -> str:
    return record.get("prompt") or record["question"]
