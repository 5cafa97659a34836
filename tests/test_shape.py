"""The scripts repeat one another on purpose; these tests keep the copies identical."""

import ast
import difflib
import re
import sys
from collections import defaultdict

import pytest
from conftest import ROOT
from folders import SCRIPTS

SOURCES = {name: (ROOT / f"{name}.py").read_text(encoding="utf-8") for name in SCRIPTS}


def test_definitions_of_one_name_are_byte_identical():
    copies = defaultdict(set)
    for script, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):  # a `forward` is compared as part of its class
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (script, node.name) != ("fqca", "quantiles"):
                copies[node.name].add("\n".join(source.splitlines()[node.lineno - 1 : node.end_lineno]))
    assert {name for name in copies if len(copies[name]) > 1} - {"forward"} == {
        "Args",
        "Agent",
        "__init__",
        "Episodes",
        "rollout",
        "compute_loss",
    }


def statement(source, starts):
    """The line on which the first statement that starts with this code begins, and that on which it ends."""
    lines = source.splitlines()
    spans = [(node.lineno, node.end_lineno) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    return min(span for span in spans if lines[span[0] - 1].lstrip().startswith(starts))


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("import", "explore_steps:"),
        ("def __post_init__", "def masked_variance"),
        ("class Output", "self.step = "),
        ("def act", "return states, self.policy"),
        ("obs, _ = tasks.reset", "next_obs, reward"),
        ("probs = ", "returns = discounted_returns"),
        ("advantage = ", "loss += args.vf_coef"),
        ("def make_optimizer", "if __name__"),
    ],
)
def test_shared_stretches_are_byte_identical(first, last):
    stretches = {
        "\n".join(source.splitlines()[statement(source, first)[0] - 1 : statement(source, last)[1]])
        for source in SOURCES.values()
    }
    assert len(stretches) == 1 and all(stretches)


@pytest.mark.parametrize(
    ("parent", "child", "added", "changed"),
    [
        ("pg", "drl", 55, 9),
        ("drl", "qca", 35, 5),
        ("qca", "hqca", 40, 4),
        ("pg", "cca", 45, 9),
        ("pg", "pg_reward_model", 40, 9),
    ],
)
def test_a_sibling_is_a_small_addition(parent, child, added, changed):
    marks = [line[0] for line in difflib.ndiff(SOURCES[parent].splitlines(), SOURCES[child].splitlines())]
    assert marks.count("+") <= added and marks.count("-") <= changed


def imported(source):
    """The top-level package of every name in every import statement."""
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.split(".")[0] for name in names}


def test_scripts_import_only_envs_and_the_requirements():
    assert imported("import os, qca.x\ndef f():\n    from drl import a") == {"os", "qca", "drl"}
    required = re.findall(r"^(\S+)==", (ROOT / "requirements.txt").read_text(), re.M)
    for source in SOURCES.values():
        assert imported(source) <= {"envs", *required, *sys.stdlib_module_names}
