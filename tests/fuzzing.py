"""Feeds damaged prompt files to the readers, which must give prompts or a UsageError.

`python tests/fuzzing.py SECONDS [FIRST_SEED]` runs for that long, and prints the seed of each failure.
"""

import gzip
import io
import json
import logging
import random
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from prompt_files import WRITERS, random_prompts

from pardec import UsageError
from pardec.text.messages import as_chat, text_of
from pardec.text.prompts import fields
from pardec.text.prompts.files import FORMATS, PromptFile

SPLINTERS = [
    *(bytes([byte]) for byte in b'",;\t|\n\r[]{}:\\ \0\x1a\xff.'),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b", b"BZh", b"\\ud83d", b"NaN", b"null", b"1e999", b"9" * 5000),
    *(b"[" * 2000, b'{"a":' * 2000, b"prompt", b"text", b"sep=;\n", b'""', b"[]", b"{}"),
]
KEYS = [
    *(
        name
        for group in vars(fields).values()
        if isinstance(group, tuple)
        for path in group
        for name in path.split(".")
    ),
    *("role", "from", "content", "value", "type", "tool_calls", "function", "function_call", "functions", "name"),
    *("arguments", "data", "prompts", "continue_final_message", "Prompt", ""),
]
LEAVES = [
    None,
    True,
    0,
    1.5,
    float("nan"),
    "",
    "Hi",
    "[",
    "[1]",
    '{"name": "f"}',
    "user",
    "gpt",
    "function_call",
    "text",
]
OPTIONS = {
    "field": ["prompt", "a.0.b", "instruction,input", ",", ".", "messages.0", "turns", "data", "body.messages"],
    "format": FORMATS,
    "encoding": ["utf-16", "cp1252", "utf-32", "hex", "idna"],
    "delimiter": [";", "tab", " ", "a"],
    "header": [1, 2, 30],
    "quotes": [True, False],
    "sheet": ["Sheet", "x"],
}


def random_value(rng, depth):
    kind = rng.random()
    if depth == 0 or kind < 0.3:
        return rng.choice(LEAVES)
    if kind < 0.45:
        message = {"role": rng.choice(["user", "assistant", "tool", "function_call"]), "content": rng.choice(LEAVES)}
        return [message | random_record(rng, depth - 1) for _ in range(rng.randint(1, 2))]
    if kind < 0.7:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return random_record(rng, depth - 1)


def random_record(rng, depth):
    return {rng.choice(KEYS): random_value(rng, depth) for _ in range(rng.randint(0, 4))}


def damaged(data, rng):
    for _ in range(rng.randint(0, 4)):
        start = rng.randint(0, len(data))
        stop = rng.choice([start, start + 1, start + rng.randint(0, 30), len(data)])
        data = data[:start] + rng.choice([b"", rng.choice(SPLINTERS), rng.randbytes(2), data[:40]]) + data[stop:]
    return data


def with_a_damaged_part(workbook, rng):
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook)) as old, zipfile.ZipFile(output, "w") as new:
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), rng) if rng.random() < 0.2 else old.read(name))
    return output.getvalue()


def try_seed(seed, folder):
    """Returns whether the file was read."""
    rng = random.Random(seed)
    if rng.random() < 0.4:
        name = "p.jsonl"
        record = random_record(rng, 3) | {rng.choice(fields.USUAL): rng.choice(["Hi", random_value(rng, 3)])}
        data = json.dumps(record, indent=rng.choice([None, 1])).encode()
    else:
        name = rng.choice(list(WRITERS))
        data = WRITERS[name](random_prompts(rng, lines=name != "p.txt"), rng)
        data = gzip.compress(data, mtime=0) if rng.random() < 0.05 else data
        data = with_a_damaged_part(data, rng) if data.startswith(b"PK") and seed % 2 else damaged(data, rng)
    options = {option: rng.choice(values) for option, values in OPTIONS.items() if rng.random() < 0.05}
    (folder / name).write_bytes(data)
    try:
        for conversation in PromptFile(folder / name, **options):
            chat = as_chat(conversation.prompt(conversation.later_turns))
            assert chat and all(isinstance(text_of(message), str) for message in chat)
            assert isinstance(conversation.answer(), str | None)
            json.dumps(conversation.own_id(), allow_nan=False)
    except UsageError:
        return False
    return True


def main(seconds, seed=0):
    logging.disable()
    began = time.monotonic()
    outcomes = {"read": 0, "refused": 0, "failed": 0}
    slowest = 0
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() - began < seconds:
            before = time.process_time()
            try:
                outcomes["read" if try_seed(seed, Path(folder)) else "refused"] += 1
            except Exception as error:
                outcomes["failed"] += 1
                print(f"seed {seed}: {error!r:.200}", flush=True)
            slowest = max(slowest, time.process_time() - before)
            seed += 1
    print(outcomes, f"slowest {slowest:.2f} s")
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
