"""Made-up word problems, so that a quick run needs no download of data."""

import random

NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gita", "Hugo")
THINGS = ("apples", "books", "coins", "eggs", "marbles", "pens", "stamps", "shells")
PROBLEMS = (
    ("{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?", "+", int.__add__),
    ("{name} has {a} {things} and gives {b} away. How many {things} are left?", "-", int.__sub__),
    ("{name} fills {b} boxes with {a} {things} each. How many {things} is that in total?", "*", int.__mul__),
)


def problem(rng: random.Random, for_training: bool = False) -> dict[str, str]:
    name = rng.choice(NAMES)
    things = rng.choice(THINGS)
    a = rng.randint(13, 99)
    b = rng.randint(2, 12)
    question, sign, operation = rng.choice(PROBLEMS)
    answer = f"That makes {a} {sign} {b} = {operation(a, b)} {things}.\n#### {operation(a, b)}"
    return {"question": question.format(name=name, things=things, a=a, b=b), "answer": answer}
