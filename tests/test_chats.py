"""A record reaches the chat template whole, and training learns every assistant's turn."""

import itertools
import json
import shutil

import pytest
import transformers
from commands import records, run
from training_runs import write_jsonl

import pardec
from pardec.runtime.settings import Settings
from pardec.text.prompts.data_sets import DataSet
from pardec.text.prompts.files import PromptFile
from pardec.training import default_config
from pardec.training.examples import read_examples

# It writes all that it is given.
VERBOSE = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else '' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '()' if enable_thinking is false else '' }}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALL_AS_TEXT = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


QUESTION = [said("user", "Q")]
INSTRUCTED = [said("system", "S"), *QUESTION]
CALLED = [*QUESTION, said("assistant", "", tool_calls=[CALL]), said("tool", "2")]
THOUGHT = [*QUESTION, said("assistant", "A", reasoning_content="hm"), said("user", "R")]
# A record, the chat that it means, and the template's keywords.
SHAPES = {
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A", "text": "### Q ### A"}, [said("user", "Q\nI")], {}),
    "alpaca without input": ({"instruction": "Q", "input": "", "output": "A"}, QUESTION, {}),
    "dolly": ({"instruction": "Q", "context": "C", "response": "A"}, [said("user", "Q\nC")], {}),
    "sharegpt": ({"conversations": shared(("system", "S"), ("human", "Q"), ("gpt", "A"))}, INSTRUCTED, {}),
    "sharegpt with tools": (
        {
            "conversations": shared(
                ("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "2")
            ),
            "tools": json.dumps(TOOLS),
        },
        CALLED,
        {"tools": TOOLS},
    ),
    "ultrachat": ({"prompt": "Q", "prompt_id": "x", "messages": [*QUESTION, said("assistant", "A")]}, QUESTION, {}),
    "first ultrachat": ({"id": "0", "data": ["Q", "A"]}, QUESTION, {}),
    "math": ({"problem": "Q", "solution": "A", "answer": "1", "unique_id": "x"}, QUESTION, {}),
    "arena": ({"question_id": "x", "turns": [{"content": "Q"}]}, QUESTION, {}),
    "eagle": ({"question_id": 1, "turns": ["Q"], "reference": ["A"]}, QUESTION, {}),
    "batch": ({"custom_id": "x", "body": {"messages": INSTRUCTED, "tools": TOOLS}}, INSTRUCTED, {"tools": TOOLS}),
    "fine-tuning": (
        {"messages": [*QUESTION, said("assistant", None, tool_calls=[CALL_AS_TEXT]), said("tool", "2")]},
        CALLED,
        {},
    ),
    "system column": ({"system_prompt": "S", "question": "Q"}, INSTRUCTED, {}),
    "parts": ({"messages": [said("user", [{"type": "text", "text": "Q"}])]}, QUESTION, {}),
    "reasoning": ({"messages": [*QUESTION, said("assistant", "A", thinking="hm"), said("user", "R")]}, THOUGHT, {}),
    "keywords": (
        {"prompt": "Q", "chat_template_kwargs": {"enable_thinking": False}},
        QUESTION,
        {"enable_thinking": False},
    ),
}


@pytest.fixture
def model(chat_folder):
    return pardec.load(chat_folder, lazy=True)


def conversation_of(record, folder, **options):
    (found,) = PromptFile(write_jsonl(folder / "p.jsonl", [record]), **options)
    return found


def text_of(model, prompt, variables=None, **settings):
    return model.tokenizer.decode(model.request(prompt, Settings.of(settings), 0, variables).tokens)


@pytest.mark.parametrize("shape", SHAPES)
def test_published_shapes_give_transformers_prompt(model, chat_folder, tmp_path, caplog, shape):
    record, chat, keywords = SHAPES[shape]
    reference = transformers.AutoTokenizer.from_pretrained(chat_folder)
    expected = reference.apply_chat_template(
        chat, chat_template=VERBOSE, add_generation_prompt=True, tokenize=False, **keywords
    )
    found = conversation_of(record, tmp_path)
    assert text_of(model, found.prompt(), found.variables, chat_template=VERBOSE) == expected
    assert not caplog.text


@pytest.mark.parametrize(
    ("record", "field", "expected"),
    [
        ({"a": {"b": [{"c": "Q"}]}}, "a.b.0.c", "Q"),
        ({"a.b": "Q", "a": {"b": "other"}}, "a.b", "Q"),
        ({"passage": "P", "question": "Q"}, "passage,question", "P\nQ"),
    ],
)
def test_a_field_is_a_path_or_several(tmp_path, record, field, expected):
    assert conversation_of(record, tmp_path, field=field).prompt() == expected


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        ({"question": "Q", "choices": ["x", "y"]}, "line 1: its choices is not part of the prompt"),
        ({"body": {"messages": QUESTION, "temperature": 0.5}}, "its temperature is not applied"),
        ({"prompt": "Q", "tools": TOOLS}, "leaves out tools"),
        ({"messages": CALLED}, "leaves out tool_calls"),
        ({"prompt": "Q", "template_kwargs": {"enable_thinking": False}}, "leaves out enable_thinking"),
    ],
)
def test_nothing_is_dropped_without_a_word(model, tmp_path, caplog, record, warning):
    found = conversation_of(record, tmp_path)
    text_of(model, found.prompt(), found.variables)
    assert warning in caplog.text


def test_a_template_that_skips_the_system_prompt_or_never_ends_a_turn(model, caplog):
    text_of(
        model,
        "Q",
        system="S",
        chat_template="{% for m in messages if m.role != 'system' %}{{ m.content }};{% endfor %}",
    )
    assert "leaves out a system message" in caplog.text
    assert "closes an answer with ';', which is no end token" in caplog.text


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([said("narrator", "Q")], "role 'narrator' is unknown"),
        ([said("user", [{"type": "image_url", "image_url": "x"}])], "image_url"),
        ([said("user", None)], "needs a role and a content"),
    ],
)
def test_what_no_template_can_take_is_refused_by_name(model, chat, message):
    with pytest.raises(pardec.UsageError, match=message):
        text_of(model, chat)


def test_a_final_assistants_message_is_continued(model):
    assert text_of(model, [*QUESTION, said("assistant", "It is")]) == "<s>[user]Q[assistant]It is"


def test_vicunas_prompt_is_fastchats(model):
    chat = [*QUESTION, said("assistant", "A"), said("user", "R")]
    assert text_of(model, chat, chat_template="vicuna", max_new_tokens=1024, fit_context=True, system="S") == (
        "<s>S USER: Q ASSISTANT: A</s>USER: R ASSISTANT:"
    )
    assert "questions. USER: Q ASSISTANT:" in text_of(model, "Q", chat_template="vicuna")


def test_the_flags_and_a_records_id_reach_the_output(model, chat_folder, tmp_path):
    (tmp_path / "t.jinja").write_text(VERBOSE)
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"question_id": 81, "turns": ["Q"]}])
    flags = ["--system=S", f"--chat_template={tmp_path}/t.jinja", '--template_kwargs={"enable_thinking": false}']
    flags += ["--model", chat_folder, "--prompts", prompts, "--strategy=autoregressive"]
    flags += ["--max_new_tokens=1024", "--fit_context"]
    expected = model.generate("[system]S[user]Q[assistant]()", "autoregressive", raw=True)
    for command in ("decode", "bench"):
        assert run(command, *flags, "--output", tmp_path / "out.jsonl").returncode == 0
        record = records(tmp_path / "out.jsonl")[0]
        assert (record["id"], record["token_ids"]) == (81, expected.token_ids)


def test_a_benchmark_cuts_each_turn_to_the_room_left(chat_folder, tmp_path):
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"question_id": 1, "turns": ["Q", "R"]}])
    flags = ["--model", chat_folder, "--prompts", prompts, "--strategy=autoregressive", "--max_new_tokens=100"]
    flags += ["--ignore_eos", f"--banned_tokens={','.join(map(str, range(97, 259)))}"]  # what is left is a byte each
    assert "fit_context" in run("bench", *flags).stderr
    assert run("bench", *flags, "--fit_context", "--output", tmp_path / "out.jsonl").returncode == 0
    first, second = records(tmp_path / "out.jsonl")
    assert len(first["token_ids"]) == 100
    assert second["prompt_tokens"] + len(second["token_ids"]) == 200


def turns(assistant, opening="[assistant]"):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}[assistant]" + assistant + "{{ eos_token }}\n"
        "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


WITHOUT_THOUGHT = "{{ m.content.split('</think>')[-1] }}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(turns("{{ m.content }}"), ["<think>x</think>one</s>", "<think>y</think>two</s>"], id="plain"),
        pytest.param(
            turns("{% if loop.last %}{{ m.content }}{% else %}" + WITHOUT_THOUGHT + "{% endif %}"),
            ["one</s>", "<think>y</think>two</s>"],
            id="only the last turn keeps its thought, as in Qwen3",
        ),
        pytest.param(
            turns(WITHOUT_THOUGHT, "[assistant]<think>"),
            ["one</s>", "y</think>two</s>"],
            id="the opening starts a thought that finished turns lose, as in R1",
        ),
        pytest.param(
            turns("{{ m.content }}", "") + "[assistant]",
            ["<think>x</think>one</s>", "<think>y</think>two</s>"],
            id="a header always follows, as in LLaDA",
        ),
    ],
)
def test_the_loss_is_on_every_assistants_turn(model, tmp_path, template, expected):
    chat = [*QUESTION, said("assistant", "<think>x</think>one"), *QUESTION, said("assistant", "<think>y</think>two")]
    assert learnt(model, tmp_path, chat, chat_template=template)[0] == expected


def test_training_learns_calls_and_not_their_results(model, tmp_path):
    chat = [*CALLED, said("assistant", "bad", weight=0), *QUESTION, said("assistant", "A")]
    stretches, whole = learnt(model, tmp_path, chat, chat_template=VERBOSE, system="S")
    assert stretches == ['add{"a": 1}</s>', "A</s>"]
    assert whole.startswith("<s>[system]S[user]Q")


def learnt(model, folder, chat, **keys):
    data = write_jsonl(folder / "chats.jsonl", [{"messages": chat}] * 2)
    example = read_examples(default_config(data=str(data), answers="given", held_out=1, **keys), model)[0]
    runs = itertools.groupby(zip(example.tokens.tolist(), example.is_answer, strict=True), lambda pair: pair[1])
    stretches = [model.tokenizer.decode([token for token, _ in pairs]) for is_answer, pairs in runs if is_answer]
    return stretches, model.tokenizer.decode(example.tokens.tolist())


def test_a_chat_for_a_model_without_a_template_gets_a_warning(chat_folder, tmp_path, caplog):
    folder = shutil.copytree(chat_folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    base = pardec.load(folder, lazy=True)
    assert text_of(base, "Q") == "<s>Q"
    assert not caplog.text
    assert text_of(base, conversation_of(SHAPES["eagle"][0], tmp_path).prompt()) == "<s>Q"
    assert "give --chat_template" in caplog.text


def test_only_the_split_that_is_asked_for_is_read(tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"question": "Q"}])
    (tmp_path / "train.jsonl").write_text("{ not JSON")
    assert [each.prompt() for each in DataSet(str(tmp_path), split="test")] == ["Q"]
    assert [each.prompt() for each in DataSet(str(tmp_path), data_files="test.jsonl")] == ["Q"]
