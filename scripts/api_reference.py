"""Writes the entries of the API reference in Markdown, from signatures and Google-style docstrings."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import pardec
import pardec.models
import pardec.training

SECTION = re.compile(r"(?m)^(Args|Attributes|Returns|Yields|Raises|Example):\n((?:    .*\n|\n(?=    ))+)")
COLUMNS = {"Args": "argument", "Attributes": "attribute"}
WIDTH = 100  # of a signature on one line


def entries(names: str) -> str:
    """Returns an entry for each name. One that starts with a dot is a member of the class before it."""
    parts: list[str] = []
    for name in names.split():
        if not name.startswith("."):
            owner = name
        parts += entry(owner + name, "###") if name.startswith(".") else entry(name, "##")
    return "\n" + "\n\n".join(part for part in parts if part) + "\n\n"


def entry(path: str, heading: str) -> Iterator[str]:
    value = functools.reduce(getattr, path.split("."), pardec)
    if not (docstring := inspect.getdoc(value)):
        raise SystemExit(f"pardec.{path} is in the API reference, and needs a docstring.")
    yield f"{heading} `{path}`"
    yield f"```python\n{signature(path, value)}\n```"
    text, *sections = SECTION.split(docstring + "\n")
    yield text.strip()
    for title, body, after in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        yield section(title, textwrap.dedent(body).strip())
        yield after.strip()


def signature(path: str, value: Any) -> str:
    """The annotations are taken from the source, which has the shapes as they were written."""
    function = getattr(value, "fget", None) or getattr(value, "func", None)
    node: Any = ast.parse(textwrap.dedent(inspect.getsource(function or value))).body[0]
    name = path.rpartition(".")[2]
    if function:
        return f"{name}: {_spelled(node.returns)}"
    if isinstance(node, ast.FunctionDef):
        return _call(name, node, f" -> {_spelled(node.returns)}")
    bases = ", ".join(map(_spelled, node.bases))
    lines = [f"class {name}({bases})" if bases else f"class {name}"]
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and _is_described(_spelled(member.target), value):
            lines.append(f"{_spelled(member.target)}: {_spelled(member.annotation)}{_default(member.value)}")
        if isinstance(member, ast.FunctionDef) and member.name == "__init__" and "Args:" in value.__doc__:
            lines.append(_call("__init__", member, "").replace("\n", "\n    "))
    return ":\n    ".join([lines[0], "\n    ".join(lines[1:])]) if lines[1:] else lines[0]


def section(title: str, body: str) -> str:
    if title == "Example":
        return f"```{'pycon' if body.startswith('>>>') else 'sh'}\n{body}\n```"
    if title not in COLUMNS:
        return f"**{title}:** {' '.join(body.split())}"
    items = (" ".join(item.split()).replace("|", "\\|").partition(": ") for item in re.split(r"\n(?=\S)", body))
    rows = (f"| `{name}` | {meaning} |" for name, _, meaning in items)
    return "\n".join([f"| {COLUMNS[title]} | meaning |", "|---|---|", *rows])


def _default(value: ast.expr | None) -> str:
    if isinstance(value, ast.Call) and _spelled(value.func).endswith("field"):
        value = next((each.value for each in value.keywords if each.arg == "default"), None)
    elif isinstance(value, ast.Call) and _spelled(value.func) == "option":
        value = value.args[0]
    return f" = {_spelled(value)}" if value else ""


def _is_described(field: str, cls: type) -> bool:
    return bool(re.search(rf"(?m)^\s+(\w+, )*{field}(, \w+)*: ", cls.__doc__ or ""))


def _call(name: str, node: ast.FunctionDef, result: str) -> str:
    # A comma between two parameters is followed by a name with its colon, or by a star.
    parameters = re.split(r", (?=\*[*,]|\*?\w+: )", _spelled(node.args))
    parameters = [each.replace("=", " = ", 1) for each in parameters if each not in ("self", "cls")]
    line = f"{name}({', '.join(parameters)}){result}"
    return (
        line if len(line) <= WIDTH else "".join([f"{name}(\n", *(f"    {each},\n" for each in parameters), ")", result])
    )


def _spelled(node: Any) -> str:
    return ast.unparse(node).replace("'", '"')
