"""The docstrings' examples are the API reference's. Those that show a result are run, and the others are parsed."""

import ast
import dataclasses
import doctest
import functools
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pardec
import pardec.models
import pardec.training

ROOT = Path(__file__).parents[1]
SCOPE = {"pardec": pardec, "jax": jax, "jnp": jnp, "np": np, "dataclasses": dataclasses}
SCOPE |= {name: getattr(pardec.models, name) for name in pardec.models.__all__}


def docstrings_with_examples():
    for path in sorted(ROOT.glob("pardec/**/*.py")):
        if ">>>" in (source := path.read_text()):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and ">>>" in (ast.get_docstring(node) or ""):
                    yield pytest.param(module, ast.get_docstring(node), id=f"{path.stem}.{node.name}")


@pytest.mark.parametrize(("module", "docstring"), list(docstrings_with_examples()))
def test_the_example(module, docstring):
    test = doctest.DocTestParser().get_doctest(docstring, {}, module, None, None)
    for example in test.examples:
        ast.parse(example.source)
        for path in re.findall(r"\bpardec\.([\w.]*\w)", example.source):
            functools.reduce(getattr, path.split("."), pardec)
    if any(example.want for example in test.examples):
        test.globs = SCOPE | vars(importlib.import_module(module))
        assert not doctest.DocTestRunner(verbose=False).run(test).failed
