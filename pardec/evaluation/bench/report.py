"""Writes a finished run's tables and plots into its folder."""

from collections.abc import Mapping, Sequence
from typing import Any

from pardec.evaluation.bench import tables
from pardec.evaluation.bench.metrics import Summary
from pardec.evaluation.bench.store import Store
from pardec.kernels import spell_backend


def caption(run: Mapping[str, Any]) -> str:
    settings = run["settings"]
    sampling = f"temperature {settings['temperature']}" if settings["temperature"] else "greedy"
    limit = f", up to {settings['max_new_tokens']} new tokens" if settings["max_new_tokens"] else ""
    limit += f", {run['holes']:.0%} of the tokens hidden" if run.get("holes") else ""
    return f"{run['model']} on {run['device']}, {spell_backend(run)}; {run['prompts']}, {sampling}{limit}."


def pass_cost_table(cost: Mapping[str, Any]) -> tables.Table:
    header = ["positions", *map(str, cost["widths"]), "reading the weights"]
    milliseconds = [f"{1e3 * seconds:.1f}" for seconds in (*cost["seconds"], cost["read_seconds"])]
    return tables.Table(
        f"A whole step by width, {cost['cached_tokens']} tokens cached", header, [["ms", *milliseconds]], 1
    )


def overview(store: Store, summaries: Sequence[Summary], cost: Mapping[str, Any]) -> list[tables.Table]:
    return [*tables.make_tables(summaries, store.run["guarantees"], by_category=False), pass_cost_table(cost)]


def as_markdown(store: Store, shown: Sequence[tables.Table]) -> str:
    return "\n".join([f"{tables.escape_markdown(caption(store.run))}\n", *map(tables.markdown, shown)])


def write_report(store: Store, summaries: Sequence[Summary], cost: Mapping[str, Any]) -> None:
    from pardec.evaluation.bench.plots import save_plots

    guarantees = store.run["guarantees"]
    shown = [*overview(store, summaries, cost), *tables.make_tables(summaries, guarantees, by_category=True)]
    stamp = f"pardec table, format version {tables.FORMAT_VERSION}"
    files = {
        "results.md": f"<!-- {stamp} -->\n{as_markdown(store, shown)}",
        "results.tex": f"% {stamp}; needs booktabs\n"
        + "\n".join(tables.latex(table, caption(store.run)) for table in shown),
        "results.csv": tables.spreadsheet(summaries, guarantees),
    }
    with store.writing():
        for name, text in files.items():
            (store.folder / name).write_text(text, "utf-8", errors="replace", newline="")
        save_plots(summaries, cost, store.folder)
