"""Writes prompts in every format, as other programs do."""

import csv
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet

WORDS = ["Why", "is", "it", "text", "prompt", "id", "1,000", "a;b", "x|y", '"so"', "'", "[1]", "{a}", "\\n", "=2", "-"]
WORDS += ["é", "中文", "🙂", "“q”", "\u2028", "\xa0", "NaN", "null", " ", "\t", ","]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def random_prompts(rng, lines=True):
    words = WORDS + ["\n", "\n\n"] * lines
    count = rng.randint(1, 5)
    return [f"Say this now: {' '.join(rng.choices(words, k=rng.randint(0, 8)))}" for _ in range(count)]


def as_records(prompts, rng):
    name = rng.choice(["prompt", "Question", "text", "instruction", "problem"])
    columns = rng.sample(["id", name, "note"], 3)
    records = (
        {"id": f"r{number}", name: prompt, "note": rng.choice(WORDS[:9])} for number, prompt in enumerate(prompts)
    )
    return [{column: record[column] for column in columns} for record in records]


def saved(text, rng):
    return text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(ENCODINGS))


def as_text(prompts, rng):
    return saved(rng.choice(["\n", "\n\n"]).join(prompts) + rng.choice(["", "\n", "\n\x1a"]), rng)


def as_json_lines(prompts, rng):
    return saved("\n".join(json.dumps(record, ensure_ascii=False) for record in as_records(prompts, rng)), rng)


def as_json(prompts, rng):
    records = as_records(prompts, rng)
    content = rng.choice([records, prompts, {"version": 2, "data": records}, {"prompts": prompts}])
    return saved(json.dumps(content, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5), rng)


def as_rows(prompts, rng):
    records = as_records(prompts, rng)
    title = rng.choice([[], [["Prompts of week 3"]], [["Export"], []]])
    return [*title, list(records[0]), *(list(record.values()) for record in records)]


def as_csv(prompts, rng, delimiters=",;|"):
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=rng.choice(delimiters), quoting=quoting, lineterminator="\n").writerows(
        as_rows(prompts, rng)
    )
    return saved(text.getvalue(), rng)


def as_parquet(prompts, rng):
    output = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(as_records(prompts, rng)), output)
    return output.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    output = io.BytesIO()
    book.save(output)
    return output.getvalue()


WRITERS = {
    "p.txt": as_text,
    "p.jsonl": as_json_lines,
    "p.json": as_json,
    "p.csv": as_csv,
    "p.tsv": lambda prompts, rng: as_csv(prompts, rng, "\t"),
    "p.parquet": as_parquet,
    "p.xlsx": lambda prompts, rng: workbook(Notes=[["About this set"]], Sheet=as_rows(prompts, rng)),
}
