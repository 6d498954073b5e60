"""Rewrites the parts of the manual that come from the code: options, flags, the API and the examples.

  python scripts/update_manual.py          # after changing any of them
  python scripts/update_manual.py --check  # names the pages that are out of date

Such a part stands between `<!-- generated: KIND NAME -->` and `<!-- end -->`.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import api_reference
from absl import flags

from pardec.core.options import spelled
from pardec.runtime.catalogue import catalogue, options_of, papers, policy_options, verifier_options
from pardec.training.config import TrainingKeys
from pardec.training.objectives.registry import OBJECTIVES

ROOT = Path(__file__).parents[1]
PART = re.compile(r"(<!-- generated: (\w+)([^>]*)-->\n).*?(<!-- end -->)", re.DOTALL)
SHARED_FLAGS = ("cli.host_flags", "cli.model_flags", "cli.decoding_flags")
COMMAND_FLAGS = ("decode", "cli.bench_flags", "check", "serve", "train", "export")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *([c.replace("|", "\\|") for c in row] for row in rows))]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def options(listed: Iterable[Any], kind: str = "option") -> str:
    return table((kind, "default", "meaning"), ((f"`{each.name}`", each.default, each.help) for each in listed))


@functools.cache
def flag_rows() -> dict[str, list[tuple[str, str, str]]]:
    """By module. The commands define flags of the same names, so each one's are taken away again."""
    rows = {}
    for module in (*SHARED_FLAGS, *COMMAND_FLAGS):
        if module in ("serve", "train", "export"):
            flags.FLAGS.remove_flag_values(list(flags.FLAGS))
        importlib.import_module(f"pardec.{module}")
        own = list(flags.FLAGS.flags_by_module_dict()[f"pardec.{module}"])
        rows[module] = [
            (f"`--{flag.name}`", spelled(None if flag.default == [] else flag.default), _help(flag)) for flag in own
        ]
        if module in COMMAND_FLAGS:
            flags.FLAGS.remove_flag_values([flag.name for flag in own])
    return rows


def _help(flag: flags.Flag) -> str:
    text = re.sub(r";\s+repeat this option.*", " May be repeated.", flag.help or "", flags=re.DOTALL)
    return re.sub(r"^<(.*?)>: (.*)", lambda found: f"{found[2]} One of {found[1].replace('|', ', ')}.", text)


KINDS: dict[str, Callable[[str], str]] = {
    "strategy": lambda name: options(next(entry for entry in catalogue() if entry.name == name).options),
    "papers": lambda _: table(
        ("`--strategy`", "guarantee", "method"), ((f"`{each.name}`", each.guarantee, each.summary) for each in papers())
    ),
    "objective": lambda name: options(options_of(OBJECTIVES[name])),
    "keys": lambda _: options(options_of(TrainingKeys), "key"),
    "policies": lambda _: table(
        ("with its defaults", "unmasks"), ((f"`{p.default}`", p.help) for p in policy_options())
    ),
    "verifiers": lambda _: table(
        ("with its defaults", "guarantee", "rule"),
        ((f"`{v.default}`", *v.help.split(": ", 1)) for v in verifier_options()),
    ),
    "flags": lambda names: table(("flag", "default", "meaning"), (r for n in names.split() for r in flag_rows()[n])),
    "api": api_reference.entries,
    "file": lambda name: f"```python\n{(ROOT / name).read_text()}```\n",
}


def main(check: bool) -> int:
    outdated = []
    for page in sorted(ROOT.glob("docs/**/*.md")):
        text = page.read_text("utf-8")
        if not len(PART.findall(text)) == text.count("<!-- generated") == text.count("<!-- end -->"):
            sys.exit(f"The markers in {page.name} do not pair up. Give each `generated` its own `end`.")
        if (new := PART.sub(lambda part: f"{part[1]}{KINDS[part[2]](part[3].strip())}{part[4]}", text)) != text:
            outdated.append(page.name)
            if not check:
                page.write_text(new, "utf-8")
    if outdated:
        print(f"{'Out of date' if check else 'Rewritten'}: {', '.join(outdated)}")
    return int(check and bool(outdated))


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit(__doc__)
    sys.exit(main(check=bool(sys.argv[1:])))
