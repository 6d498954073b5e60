"""Summaries as Markdown, LaTeX and CSV. Names from users' files stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pardec.evaluation.bench.intervals import Estimate
from pardec.evaluation.bench.metrics import OVERALL, Summary

FORMAT_VERSION = 1
SHOWN_DEPTHS = 6
MAX_CATEGORIES = 12
MISSING = "-"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int  # the first ones, which align left


def _speed_up(row: Summary) -> str | None:
    if row.speed_up is None:
        return None
    has_interval = row.speed_up_low is not None and row.speed_up_low != row.speed_up_high
    return f"{row.speed_up:.2f}" + (f" [{row.speed_up_low:.2f}, {row.speed_up_high:.2f}]" if has_interval else "")


def _by_depth(row: Summary) -> str | None:
    return " ".join(f"{share:.2f}" for share in (row.acceptance_by_depth or [])[:SHOWN_DEPTHS]) or None


def _number(field: str, spec: str, scale: float = 1) -> Callable[[Summary], str | None]:
    return lambda row: None if getattr(row, field) is None else format(getattr(row, field) * scale, spec)


def _with_interval(estimate: Estimate | None, spec: str) -> str | None:
    if estimate is None:
        return None
    if estimate.low == estimate.high:
        return f"{estimate.value:{spec}}"
    return f"{estimate.value:{spec}} [{estimate.low or 0:{spec}}, {estimate.high or 0:{spec}}]"


def _quality(field: str, spec: str) -> Callable[[Summary], str | None]:
    return lambda row: _with_interval(row.intervals.get(field), spec)


def _score(name: str) -> Callable[[Summary], str | None]:
    return lambda row: _with_interval(row.scores.get(name), ".3f")


def is_scored(row: Summary) -> bool:
    """Returns whether its outputs were compared with answers, which one that is cut off cannot match."""
    return bool(row.scores or row.intervals.keys() - {"base_loss"})


def full_name(row: Summary) -> str:
    return f"{row.contender} at {row.setting}" if row.setting else row.contender


Columns = Mapping[str, Callable[[Summary], str | None]]
SPEED: Columns = {
    "tokens/s": _number("tokens_per_second", ".1f"),
    "speed-up [95%]": _speed_up,
    "with prefill: tokens/s": _number("tokens_per_second_with_prefill", ".1f"),
    "with prefill: speed-up": _number("speed_up_with_prefill", ".2f"),
    "tokens/pass": _number("tokens_per_pass", ".2f"),
    "equal to baseline": lambda row: f"{row.equal_to_baseline}/{row.outputs}",
    "accuracy": _quality("accuracy", ".1%"),
    "cut off": lambda row: f"{row.cut_off}/{row.outputs}" if row.cut_off and is_scored(row) else None,
    "repeated 4-grams": _number("repetition", ".1%"),
    "base model's loss": _quality("base_loss", ".3f"),
    "collapsed": lambda row: row.collapse and "YES",
}
REFERENCES: Columns = {
    "BLEU": _quality("bleu", ".1f"),
    "chrF": _quality("chrf", ".1f"),
    "ROUGE-1": _quality("rouge_1", ".1f"),
    "ROUGE-2": _quality("rouge_2", ".1f"),
    "ROUGE-L": _quality("rouge_l", ".1f"),
    "WER": _quality("word_error_rate", ".1f"),
}
DRAFTS: Columns = {
    "positions/pass": _number("positions_per_pass", ".1f"),
    "drafts accepted": _number("drafts_accepted", ".0%"),
    "accepted at depth 1, 2, ...": _by_depth,
    "draft passes/pass": _number("draft_passes_per_pass", ".2f"),
    "drafter's time": _number("drafter_share", ".1%"),
}
COSTS: Columns = {
    "prefill tokens/s": _number("prefill_tokens_per_second", ".0f"),
    "first token (s)": _number("first_token_seconds", ".2f"),
    "compile (s)": _number("compile_seconds", ".1f"),
    "peak memory (GB)": _number("peak_bytes", ".2f", 1e-9),
}


def make_tables(summaries: Sequence[Summary], guarantees: Mapping[str, str], by_category: bool) -> list[Table]:
    rows = [row for row in summaries if (row.category != OVERALL) == by_category]
    names: dict[str, Callable[[Summary], str | None]] = {"category": lambda row: row.category} if by_category else {}
    names |= _names(summaries)
    scores = {name: _score(name) for row in rows for name in row.scores}

    def table(title: str, texts: Columns, numbers: Columns) -> Table:
        numbers = {name: cell for name, cell in numbers.items() if any(map(cell, rows))}
        shown = [row for row in rows if any(cell(row) for cell in numbers.values())]
        cells = [[cell(row) or MISSING for cell in (*texts.values(), *numbers.values())] for row in shown]
        return Table(title + " by category" * by_category, [*texts, *numbers], cells, len(texts))

    speed = table("Speed", {**names, "guarantee": lambda row: guarantees[row.contender]}, SPEED)
    others = {"Scores": {**REFERENCES, **scores}, "Drafts": DRAFTS, "Costs": COSTS}
    return [each for each in (speed, *(table(title, names, cells) for title, cells in others.items())) if each.rows]


def by_task(summaries: Sequence[Summary]) -> list[Table]:
    """Returns Spec-Bench's table, with a column for each category, if there are a few."""
    overall = [row for row in summaries if row.category == OVERALL]
    categories = list(dict.fromkeys(row.category for row in summaries[len(overall) :]))
    if not 0 < len(categories) <= MAX_CATEGORIES:
        return []
    is_timed = any(row.speed_up_with_prefill for row in overall)
    figure = SPEED["with prefill: speed-up" if is_timed else "tokens/pass"]
    names = _names(summaries)
    last = {"mean accepted tokens": SPEED["tokens/pass"]} if is_timed else {}
    last[OVERALL] = figure
    cells = {(row.contender, row.batch_size, row.setting, row.category): figure(row) for row in summaries}
    lines = [
        [
            *(name(row) for name in names.values()),
            *(cells.get((row.contender, row.batch_size, row.setting, category)) for category in categories),
            *(cell(row) for cell in last.values()),
        ]
        for row in overall
    ]
    title = "Speed-up with prefill, by task" if is_timed else "Tokens per pass, by task"
    return [Table(title, [*names, *categories, *last], [[x or MISSING for x in line] for line in lines], len(names))]


def _names(summaries: Sequence[Summary]) -> dict[str, Callable[[Summary], str | None]]:
    names: dict[str, Callable[[Summary], str | None]] = {"strategy": lambda row: row.contender}
    if any(row.batch_size != 1 for row in summaries):
        names["batch"] = lambda row: str(row.batch_size)
    if any(row.setting for row in summaries):
        names["setting"] = lambda row: row.setting
    return names


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    """Escapes text, but for an underscore within a word and a bracket that opens no link, which mean nothing."""
    return re.sub(r"[\\`*|<>&~$#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|(?<=:)/|(?<=www)\.", r"\\\g<0>", one_line(text))


def markdown(table: Table) -> str:
    """Returns a Markdown table that is padded, so that it also reads in a terminal."""
    lines = [list(map(escape_markdown, row)) for row in (table.header, *table.rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    is_text = [index < table.text_columns for index in range(len(widths))]
    lines.insert(1, ["-" * (width - 1) + ("-" if text else ":") for width, text in zip(widths, is_text, strict=True)])
    padded = (
        [
            cell.ljust(width) if text else cell.rjust(width)
            for cell, width, text in zip(line, widths, is_text, strict=True)
        ]
        for line in lines
    )
    return f"## {table.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in padded)


LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or a row's end would take them as its argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def escape_latex(text: str) -> str:
    return one_line(text).translate(str.maketrans(LATEX))


def latex(table: Table, caption: str) -> str:
    """Returns a LaTeX table, which needs the booktabs package."""
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    return "\n".join(
        [
            r"\begin{table*}[htbp]",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{escape_latex(f'{table.title}. {caption}')}}}",
            rf"\label{{tab:{'-'.join(re.findall('[a-z0-9]+', table.title.lower()))}}}",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            "\\end{table*}\n",
        ]
    )


def spreadsheet(summaries: Sequence[Summary], guarantees: Mapping[str, str]) -> str:
    """Returns every figure unrounded, as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def cell(value: Any) -> Any:
        if isinstance(value, list):
            return " ".join(map(str, value))
        if not isinstance(value, str):
            return value
        text = one_line(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    def line(row: Summary) -> dict[str, Any]:
        fields = {name: value for name, value in vars(row).items() if not isinstance(value, dict)}
        fields |= {"guarantee": guarantees[row.contender], "format_version": FORMAT_VERSION}
        estimates = row.intervals | {f"score_{one_line(name)}": estimate for name, estimate in row.scores.items()}
        for name, estimate in estimates.items():
            fields |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        return {name: cell(value) for name, value in fields.items()}

    lines = list(map(line, summaries))
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for each in lines for name in each)))
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()
