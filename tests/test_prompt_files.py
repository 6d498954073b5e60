"""Files as people save them read like clean ones, or the message names line and cause."""

import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from pardec import UsageError
from pardec.text.prompts.files import PromptFile
from pardec.text.prompts.lines import MAX_RECORD

PROMPTS = [' Say "hi", twice; é ', "Two\u2028=lines"]
TEXT = "".join(f"{prompt}\n" for prompt in PROMPTS)
RECORDS = [{"id": number, "prompt": prompt} for number, prompt in enumerate(PROMPTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'id,prompt\n1," Say ""hi"", twice; é "\n2,Two\u2028=lines\n'


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [conversation.opening for conversation in PromptFile(folder / name, **options)]


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
        lambda text: text.removesuffix("\n").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
@pytest.mark.parametrize(
    ("name", "text"), [("p.txt", TEXT), ("p.jsonl", JSONL), ("P.CSV", CSV), ("p.json", json.dumps(RECORDS, indent=1))]
)
def test_encodings_and_line_ends(tmp_path, name, text, save):
    assert read(tmp_path, name, save(text)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'sep=;\nID; Question \n1;" Say ""hi"", twice; é "\n;\n2;Two\u2028=lines;;\n'),
        ("p.csv", "My prompts, exported today\n,\n" + CSV),
        ("p.csv", "Prompt,\n\n" + CSV),
        ("p.csv", 'TEXT\tid\n Say "hi", twice; é \t1\nTwo\u2028=lines\n'),
        ("p.csv", 'id, prompt\n1, " Say ""hi"", twice; é "\n2, Two\u2028=lines\n'),
        ("p.csv", "Question, answer and notes for week 3\n" + CSV),
        ("p.tsv", "prompt\n" + TEXT),
        ("p.json", JSONL),
        ("p.jsonl", json.dumps(RECORDS)),
        ("p.json", json.dumps(PROMPTS)),
        ("p.jsonl", json.dumps(PROMPTS) + "\n"),
        ("p.jsonl", "\n".join(json.dumps([prompt]) for prompt in PROMPTS)),
        ("p.json", json.dumps({"version": 1, "data": RECORDS})),
        ("p.jsonl", "".join(json.dumps({"Turns": [prompt, "And then?"], "text": None}) for prompt in PROMPTS)),
    ],
)
def test_layouts(tmp_path, name, text):
    assert read(tmp_path, name, text) == PROMPTS


@pytest.mark.parametrize(
    ("name", "array"),
    [("p.jsonl", json.dumps(RECORDS)), ("p.jsonl", json.dumps(PROMPTS, indent=1)), ("p.json", json.dumps(PROMPTS))],
)
def test_joined_arrays(tmp_path, name, array):
    assert read(tmp_path, name, f"{array}\n{array}\n") == 2 * PROMPTS


def test_a_line_of_messages_is_refused_before_its_first_message_is_read(tmp_path):
    chat = json.dumps([{"role": "user", "text": "A"}, {"role": "assistant", "text": "B"}])
    (tmp_path / "p.jsonl").write_text(f"{chat}\n{chat}\n")
    with pytest.raises(UsageError, match=r'line 1: .*"messages"'):
        next(iter(PromptFile(tmp_path / "p.jsonl")))


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "p.Parquet")
    assert [conversation.opening for conversation in PromptFile(tmp_path / "p.Parquet")] == PROMPTS


def test_chats_in_both_spellings_lose_their_last_answer(tmp_path):
    chat = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}, {"role": "user", "content": "C"}]
    other = [{"from": ["human", "gpt"][i % 2], "value": text} for i, text in enumerate("ABCD")]
    assert read(tmp_path, "p.json", json.dumps([{"messages": chat}, {"messages": other}])) == [chat, chat]


@pytest.mark.parametrize(
    ("name", "content", "message", "option", "settled"),
    [
        ("p.txt", b"a\ncaf\xe9\n", "line 2: .*--encoding", {"encoding": "cp1252"}, ["a", "café"]),
        ("p.csv", "prompt\nplain\nHello, you\n", "line 3: .*--delimiter", {"delimiter": ";"}, ["plain", "Hello, you"]),
        ("p.csv", "My set, text\nid,prompt\n1,A\n", "line 1: .*--header", {"header": 2}, ["A"]),
        ("p.csv", "prompt,kind\nHi,text\n", "line 1: .*--header", {"header": 1}, ["Hi"]),
        ("p.tsv", 'id\tprompt\n1\t"A\n2\tB"\n', "line 2: .*--noquotes", {"quotes": False}, ['"A', 'B"']),
        ("p.tsv", 'prompt\n"Hamlet" is by?\n', "line 2: .*--noquotes", {"quotes": False}, ['"Hamlet" is by?']),
        ("p.csv", "text,question\nA,B\n", "line 2: .*--field", {"field": "Question"}, ["B"]),
        ("p.csv", "id,input\n1,A\n", "line 1: .*--field", {"field": "input"}, ["A"]),
        ("p.jsonl", '\n{"instruction": "A"}', "line 2: .*only instruction.*--field", {"field": "instruction"}, ["A"]),
        ("p.txt", '{"prompt": "A"}', "line 1: .*--format jsonl", {"format": "jsonl"}, ["A"]),
        ("p.jsonl", '["A", "B"]\n["C", "D"]', 'line 1: .*"turns".*--format json', {"format": "json"}, list("ABCD")),
        ("p.jsonl", '{"prompt": "A"}\n["B", "C"]\n', "line 2: .*--format json", {"format": "json"}, list("ABC")),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(tmp_path, name, content, message, option, settled):
    with pytest.raises(UsageError, match=f"{name}, {message}"):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, **option) == settled


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "\n \n", "holds no prompts"),
        ("p.csv", "", "holds no prompts"),
        ("p.xlsx", "PK", "Save it as CSV"),
        ("p.parquet", "PAR1", "not a whole Parquet file"),
        ("p.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "Cannot read"),
        ("p.jsonl", JSONL + "{'prompt': 'A'}\n" + JSONL, "line 3: this is not valid JSON"),
        ("p.jsonl", JSONL + '{"prompt": "A', "line 3: this is not valid JSON"),
        ("p.json", json.dumps(RECORDS)[:-1], "closing bracket"),
        ("p.jsonl", '{"prompt": 7}', "line 1: its prompt is 7"),
        ("p.jsonl", '{"messages": [{"role": "user"}]}', "needs a role and a content"),
        ("p.csv", 'id,prompt\n1,"A\nB"\n2,\n', "line 4: its prompt is empty"),
        ("p.csv", 'id,prompt\n1,"A\n2,B\n', "line 2: this row is not valid CSV"),
        ("p.csv", "prompt,Prompt\nA,B\n", "two columns"),
        pytest.param("p.txt", "a\n" + "x" * (MAX_RECORD + 1), "line 2: this record is longer", id="long-line"),
        pytest.param(
            "p.jsonl", JSONL + '{"a": "' + "x" * 3 * MAX_RECORD, "line 3: this record is longer", id="long-json"
        ),
        pytest.param("p.json", '{"a":' + "[" * 40 + "]" * 40 + "}", "nests deeper than 32", id="deep"),
        pytest.param("p.json", "[" * 100_000, "nests deeper than 32", id="very-deep"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name, content)


def test_a_json_array_is_not_held_in_memory(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([{"prompt": f"{number:0500}"} for number in range(10_000)]))
    tracemalloc.start()
    total = sum(int(conversation.opening) for conversation in PromptFile(tmp_path / "p.json"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == sum(range(10_000))
    assert peak < 1_000_000
