"""The docs' code runs, what they name exists, and their commands are those of the saved curves."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import sweep
import tyro
from conftest import ROOT, metrics, train
from packaging.requirements import Requirement

import qca

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def test_the_loop_in_the_docs_finds_the_best_arm_with_little_variance():
    names = {}
    exec(blocks("docs/copying.md", "python")[1], names)
    assert names["logits"].softmax(0)[2] > 0.9
    assert names["advantage"].var() < 0.01 * names["returns"].var()


def test_the_docs_load_a_trained_agent_and_play_an_episode():
    names = {}
    exec(blocks("docs/copying.md", "python")[0].replace("2e4", "1e3"), names)
    assert names["episode"].actions.shape == (names["tasks"].score.item(), 1)
    assert names["agent"].policy[0].weight.equal(names["saved"]["agent"]["policy.0.weight"])


def test_the_docs_fast_task_is_learned(monkeypatch):
    Path("my_module.py").write_text(blocks("docs/tasks.md", "python")[0], encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(qca, "ROWS", 20)
    rows = metrics(train(qca, env="my_module:Ferry", num_envs=64, hidden_size=32, total_timesteps=1e5))
    assert rows[0]["score"] < 0.5 and rows[-1]["score"] > 0.9


def test_the_docs_first_variant_goes_from_copy_to_plot():
    for name in ("hqca.py", "envs.py"):
        shutil.copy(ROOT / name, ".")
    Path("benchmark").symlink_to(ROOT / "benchmark")
    commands = blocks("docs/copying.md", "sh")[0].replace("4e5 --seeds 1 2 3", "2e3 --seeds 1")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    table = subprocess.check_output(["bash", "-ec", commands], text=True, env=os.environ | {"PATH": path})
    assert "| HQCA | 1 |" in table and "| mixed | 1 |" in table and Path("mixed.png").exists()
    ours, theirs = (metrics(file.parent) for file in sorted(Path("runs/mixed").glob("*/args.json")))
    assert ours[0]["value_loss"] == theirs[0]["value_loss"] and ours[0]["policy_loss"] != theirs[0]["policy_loss"]


def test_the_documented_sweeps_ask_for_the_saved_curves_and_for_no_others(monkeypatch):
    monkeypatch.setitem(sys.modules, "benchmark.minatar_ids", pytest)  # the tests do not install MinAtar
    demo = [block for block in blocks("README.md", "sh") if "sweep.py" in block]
    echo = 'python() { printf "%q " "$@"; echo; }\n'
    lines = subprocess.check_output(["bash", "-euc", echo + "".join(demo + blocks("docs/results.md", "sh"))], text=True)
    asked = set()
    for tool, *flags in map(shlex.split, lines.splitlines()):
        if tool == "benchmark/sweep.py":
            jobs = sweep.plan(*tyro.cli(sweep.Sweep, args=flags, return_unknown_args=True))
            asked |= {(job.experiment, job.args["total_timesteps"]) for job in jobs}
    runs = [json.loads(line) for path in ROOT.glob("benchmark/results/*.jsonl") for line in path.open()]
    assert asked == {(sweep.experiment(run["script"], run["args"]), run["args"]["total_timesteps"]) for run in runs}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_each_dependency_is_pinned_within_its_range():
    pins = dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / "requirements.txt").read_text(), re.M))
    needs = [Requirement(x) for x in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]]
    assert pins.keys() == {need.name for need in needs} and all(pins[need.name] in need.specifier for need in needs)
