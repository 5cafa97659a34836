"""The scripts repeat one another on purpose; these tests keep the copies identical."""

import ast
import difflib
import sys
from collections import defaultdict

import pytest
from conftest import ROOT, SCRIPTS

SOURCES = {name: (ROOT / f"{name}.py").read_text(encoding="utf-8") for name in SCRIPTS}


def test_definitions_of_one_name_are_byte_identical():
    copies = defaultdict(set)
    for script, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (script, node.name) != ("fqca", "quantiles"):
                copies[node.name].add("\n".join(source.splitlines()[node.lineno - 1 : node.end_lineno]))
    assert {name for name in copies if len(copies[name]) > 1} == {"Args", "Agent", "__init__", "compute_loss"}


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("import csv", "    vf_coef"),
        ("class Agent", "self.value = "),
        ("def compute_loss", "# name: (cost, [T, B])"),
        ("    advantage = (returns - baseline)", "# a later flag wins"),
    ],
)
def test_shared_stretches_are_byte_identical(start, end):
    assert len({source[source.index(start) : source.index(end)] for source in SOURCES.values()}) == 1


@pytest.mark.parametrize(("parent", "child"), [("pg", "drl"), ("drl", "qca"), ("qca", "hqca"), ("pg", "cca")])
def test_a_sibling_is_a_small_addition(parent, child):
    marks = [line[0] for line in difflib.ndiff(SOURCES[parent].splitlines(), SOURCES[child].splitlines())]
    assert marks.count("+") < 60 and marks.count("-") < 10


def test_scripts_import_only_envs_and_the_requirements():
    allowed = {"envs", "torch", "filelock", "tyro", "tqdm"} | sys.stdlib_module_names
    for source in SOURCES.values():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert getattr(node, "module", node.names[0].name).split(".")[0] in allowed
