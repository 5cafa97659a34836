"""The scripts repeat one another on purpose; these tests keep the copies identical."""

import ast
import difflib
import sys
from collections import defaultdict

import pytest
from folders import ROOT, SCRIPTS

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


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("import csv", "    vf_coef"),
        ("class Agent", "self.value = "),
        ("    def __init__(self, **given", "def discounted_returns"),
        ("    while not tasks.finished", "steps.append"),
        ("    probs = log_probs.exp()", "args.gamma)\n"),
        ("    advantage = (returns - baseline)", 'logs["value_loss"]\n'),
        ("# The algorithm ends here", "the folder above"),
    ],
)
def test_shared_stretches_are_byte_identical(start, end):
    assert all(end in source[source.index(start) :] for source in SOURCES.values())
    assert len({source[source.index(start) :].split(end)[0] for source in SOURCES.values()}) == 1


@pytest.mark.parametrize(
    ("parent", "child", "added", "changed"),
    [
        ("pg", "drl", 55, 9),
        ("drl", "qca", 30, 4),
        ("qca", "hqca", 35, 4),
        ("pg", "cca", 45, 9),
        ("pg", "pg_reward_model", 35, 9),
    ],
)
def test_a_sibling_is_a_small_addition(parent, child, added, changed):
    marks = [line[0] for line in difflib.ndiff(SOURCES[parent].splitlines(), SOURCES[child].splitlines())]
    assert marks.count("+") <= added and marks.count("-") <= changed


def test_scripts_import_only_envs_and_the_requirements():
    allowed = {"envs", "torch", "filelock", "pydantic", "tyro", "tqdm"} | sys.stdlib_module_names
    for source in SOURCES.values():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert getattr(node, "module", node.names[0].name).split(".")[0] in allowed
