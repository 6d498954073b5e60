"""A finished benchmark as tables, notes and plots, on screen and in its folder."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pardec.errors import UsageError, unknown
from pardec.evaluation.bench import tables
from pardec.evaluation.bench.metrics import OVERALL, Summary
from pardec.evaluation.bench.store import Store
from pardec.kernels import spell_backend
from pardec.runtime.registry import split_options
from pardec.system.storage import write_whole, writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class Benchmark:
    """A benchmark's results. A notebook displays its speeds, and printing it gives all that the command prints.

    Attributes:
        rows: The rows of results.csv, with its figures as attributes, such as `contender`, `category`, `speed_up` and
            `tokens_per_pass`. Those of the category `overall` come first.
        run: The content of run.json: the model, the device, the prompts and the settings.
        cost: The median `seconds` of a step at each of some `widths`, and the `read_seconds` for the weights alone.
        plans: The contender, the batch size and the plan, for each plan that a strategy such as `auto` chose.
    """

    rows: list[Summary]
    run: Mapping[str, Any]
    cost: Mapping[str, Any]
    plans: list[tuple[str, int, str]]

    @property
    def has_equal_bits(self) -> bool:
        """Whether the run was measured on the CPU kernels alone, which round alike at every width."""
        return self.run["attention"] == self.run["kernels"] != "xla"

    def plot(self, name: str = "speed") -> "Figure":
        """Draws one of the benchmark's figures. A `UsageError` says what the run lacks for it, if anything.

        Args:
            name: One of speed, pass_cost, acceptance, categories, quality and batch_size.

        Returns:
            A matplotlib figure.

        Example:
            >>> pardec.benchmark(model, ["lookup"]).plot("acceptance").savefig("acceptance.pdf")
        """
        from pardec.evaluation.bench.plots import NEEDS, draw

        if name not in NEEDS:
            raise unknown("plot", name, NEEDS)
        if (figure := draw(name, self.rows, self.cost)) is None:
            raise UsageError(f"This benchmark has no plot {name}, which needs {NEEDS[name]}.")
        return figure

    @property
    def notes(self) -> list[str]:
        """The sentences below the tables: what `auto` chose, and why a row should not be taken at its word."""
        notes = [f"At batch {size}, {label} chose {plan}." for label, size, plan in self.plans]
        rounding = "" if self.has_equal_bits else " This back end rounds differently at each width."
        overall = [row for row in self.rows if row.category == OVERALL]
        if not overall:  # on a further host, which resumed a finished run
            return notes
        worst = max(overall, key=lambda row: row.cut_off)
        if worst.cut_off and tables.is_scored(worst) and not self.run.get("holes"):
            notes.append(
                f"Up to {worst.cut_off} of {worst.outputs} answers were cut off by the limit, and are scored as they "
                "stand. Raise --max_new_tokens."
            )
        if abs((bias := overall[0].speed_up_with_prefill or 1) - 1) >= 0.005:
            notes.append(
                "Spec-Bench counts the baseline's tokens anew from its text, less one. That alone gives each "
                f"speed-up with prefill a factor of {bias:.2f}."
            )
        for row in overall:
            if row.collapse:
                notes.append(f"COLLAPSE of {tables.full_name(row)}: {row.collapse}. Its speed-up does not count.")
            if self.run["guarantees"][row.contender] == "exact" and row.equal_to_baseline < row.outputs:
                notes.append(
                    f"{tables.full_name(row)} claims to be exact, but {row.outputs - row.equal_to_baseline} outputs "
                    f"differ from the baseline's.{rounding} Their records give position and logit margin as "
                    "first_difference."
                )
        return notes

    def caption(self) -> str:
        """Returns a sentence with the model, its drafts, the device, the back end, the prompts and the sampling."""
        run = self.run
        settings = run["settings"]
        sampling = f"temperature {settings['temperature']}" if settings["temperature"] else "greedy"
        if swept := sorted({key for setting in run.get("swept_settings", ()) for key in split_options(setting)}):
            sampling = f"{sampling}, " * ("temperature" not in swept) + f"swept {' and '.join(swept)}"
        limit = f", up to {settings['max_new_tokens']} new tokens" if settings["max_new_tokens"] else ""
        limit += f", {run['holes']:.0%} of the tokens hidden" if run.get("holes") else ""
        attention = " and ".join(run.get("attention_picked", ())) or run["attention"]
        backend = spell_backend({**run, "attention": attention})
        drafts = f" with drafts from {', '.join(run['drafts'])}," if run.get("drafts") else ""
        return f"{run['model']}{drafts} on {run['device']}, {backend}; {run['prompts']}, {sampling}{limit}."

    def overview(self) -> list[tables.Table]:
        """Returns the tables that are printed."""
        cost = self.cost
        header = ["positions", *map(str, cost["widths"]), "reading the weights"]
        milliseconds = ["ms", *(f"{1e3 * seconds:.1f}" for seconds in (*cost["seconds"], cost["read_seconds"]))]
        title = f"A whole step by width, {cost['cached_tokens']} tokens cached"
        overall = tables.make_tables(self.rows, self.run["guarantees"], by_category=False)
        by_width = [tables.Table(title, header, [milliseconds], 1)] if cost["widths"] else []
        return [*overall[:1], *tables.by_task(self.rows), *overall[1:], *by_width]

    def markdown(self, shown: list[tables.Table]) -> str:
        """Returns the caption and those tables as Markdown."""
        return "\n".join([f"{tables.escape_markdown(self.caption())}\n", *map(tables.markdown, shown)])

    def __repr__(self) -> str:
        return "\n".join([self.markdown(self.overview()), *map(tables.one_line, self.notes)])

    def _repr_markdown_(self) -> str:
        return "\n\n".join(
            [
                self.markdown([each for each in self.overview() if each.title in ("Speed", "Scores")]),
                *map(tables.escape_markdown, self.notes),
            ]
        )


def write_report(store: Store, result: Benchmark, for_harnesses: Iterable[tuple[str, bytes]]) -> None:
    """Writes the tables, the plots and the files for other harnesses into the store's folder."""
    from pardec.evaluation.bench.plots import save_plots

    guarantees = store.run["guarantees"]
    shown = [*result.overview(), *tables.make_tables(result.rows, guarantees, by_category=True)]
    stamp = f"pardec table, format version {tables.FORMAT_VERSION}"
    files = {
        "results.md": f"<!-- {stamp} -->\n{result.markdown(shown)}",
        "results.tex": f"% {stamp}; needs booktabs\n"
        + "\n".join(tables.latex(table, result.caption()) for table in shown),
        "results.csv": tables.spreadsheet(result.rows, guarantees),
    }
    with writing(store.folder):
        for name, text in files.items():
            write_whole(store.folder / name, text.encode(errors="replace"))
        for name, content in for_harnesses:
            (store.folder / name).parent.mkdir(exist_ok=True)
            write_whole(store.folder / name, content)
        save_plots(result.rows, result.cost, store.folder)
