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
from statistics import fmean

import pytest
import sweep
import torch
import tyro
from conftest import ROOT, checkpoint, load, metrics, train
from packaging.requirements import Requirement

import hqca
import qca

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def shell(commands):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(["bash", "-ec", commands], text=True, env=os.environ | {"PATH": path})


@pytest.fixture
def clone():
    """Make the current folder look like a clone, in which the page's diff has been saved."""
    for file in (ROOT / "hqca.py", *ROOT.glob("*envs.py")):
        shutil.copy(file, ".")
    Path("benchmark").symlink_to(ROOT / "benchmark")
    Path("ppo.diff").write_text(blocks("docs/copying.md", "diff")[0], encoding="utf-8")


@pytest.fixture
def ppo(clone):
    shell(blocks("docs/copying.md", "sh")[0].split("python ")[0])
    return load("ppo.py")


def test_the_loop_in_the_docs_finds_the_best_arm_with_little_variance():
    names = {}
    exec(blocks("docs/copying.md", "python")[-1], names)
    assert names["logits"].softmax(0)[2] > 0.9
    assert names["advantage"].var() < 0.01 * names["returns"].var()


def test_the_docs_train_an_agent_play_it_read_its_luck_and_hand_it_to_a_copy(ppo, monkeypatch):
    for script in (hqca, ppo):
        monkeypatch.setattr(script, "ROWS", 2)
    trains, plays, reads_luck, loads, goes_on, _ = blocks("docs/copying.md", "python")
    names = {}
    exec(trains.replace("2e4", "1e3"), names)
    weights = checkpoint(names["folder"])["agent"]
    torch.testing.assert_close(names["agent"].state_dict(), weights, check_device=False)

    logits = {plays: [], reads_luck: []}
    for code, seen in logits.items():  # the loop over `act` must play the very episode that `rollout` plays
        names["agent"], names["tasks"] = hqca.build(names["args"], names["saved"])
        names["agent"].policy.register_forward_hook(lambda _, __, output, seen=seen: seen.append(output))
        exec(code, names)
    length = int(names["tasks"].score.item())  # CartPole pays 1 a step
    torch.testing.assert_close(logits[plays], logits[reads_luck][:length], rtol=0, atol=0)
    level = names["estimates"]["level"]
    assert level.shape == names["episode"].actions.shape == (length, 1) and 0 < level.min() < level.max() < 1

    exec(loads, names)
    assert isinstance(names["agent"], ppo.Agent)
    torch.testing.assert_close(names["agent"].state_dict(), weights, check_device=False)
    exec(goes_on.replace("4e4", "2e3"), names)
    before, after = metrics(names["folder"]), metrics(names["new_folder"])
    assert after[: len(before)] == before and after[-1]["global_step"] >= 2e3


def test_a_script_that_a_notebook_cell_wrote_is_imported_without_training_and_then_trains():
    Path("mine.py").write_bytes((ROOT / "hqca.py").read_bytes())  # all that %%writefile does
    for file in ROOT.glob("*envs.py"):
        shutil.copy(file, ".")
    cell = "import importlib, mine; importlib.reload(mine); mine.train(mine.Args(num_envs=2, total_timesteps=1))"
    subprocess.run([sys.executable, "-c", cell, "-f", "kernel.json"], check=True)  # a kernel's own arguments
    (folder,) = Path("runs").iterdir()
    assert checkpoint(folder)["script"] == "mine" and (folder / "source/0/mine.py").exists()


def test_the_docs_set_a_resumed_runs_threads_back_to_their_default():
    folder = train(hqca, num_threads=2, total_timesteps=1)
    exec(blocks("docs/runs.md", "python")[0], {"hqca": hqca, "folder": folder})
    assert checkpoint(folder)["args"]["num_threads"] == 1


def test_the_docs_fast_task_is_learned(monkeypatch):
    Path("my_module.py").write_text(blocks("docs/tasks.md", "python")[0], encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(qca, "ROWS", 20)
    rows = metrics(train(qca, env="my_module:Ferry", num_envs=64, hidden_size=32, total_timesteps=1e5))
    assert rows[0]["score"] < 0.5 and rows[-1]["score"] > 0.9


def test_the_ppo_variant_goes_from_diff_to_plot(clone):
    commands = blocks("docs/copying.md", "sh")[0].replace("2e4 --seeds 1 2 3", "1e3 --seeds 1")
    table = shell(commands)
    assert "| HQCA | 1 |" in table and "| ppo | 1 |" in table and Path("ppo.png").exists()


def test_the_ppo_variant_learns_cartpole_from_fewer_steps_than_hqca(ppo, monkeypatch):
    scores = {}
    for script in (hqca, ppo):
        monkeypatch.setattr(script, "ROWS", 4)
        settings = {"env": "CartPole-v1", "hidden_size": 32, "num_envs": 16, "learning_rate": 2e-3}
        runs = [metrics(train(script, seed=seed, total_timesteps=7e3, **settings)) for seed in (1, 2, 3)]
        scores[script] = fmean(rows[-1]["score"] for rows in runs)
    assert scores[ppo] > max(60, 1.5 * scores[hqca])  # a random policy scores 22


def test_the_ppo_variant_with_one_epoch_has_hqcas_gradient_and_clips_a_ratio_that_has_moved_far(ppo, build):
    found = []
    for script, settings in ((hqca, {}), (ppo, {"epochs": 1})):
        torch.manual_seed(0)
        agent, tasks, args = build(script, **settings)
        script.update(agent, tasks, script.make_optimizer(agent, args), args)
        found.append([weight.grad for weight in agent.parameters()])
    torch.testing.assert_close(*found)

    episodes = ppo.rollout(agent, tasks)
    old = ppo.compute_loss(agent, episodes, args)[2]
    for moved, clipped in ((1, True), (0.1, False), (-1, False)):  # how far log π has moved the advantage's way
        earlier = old | {"log_prob": old["log_prob"] - moved * old["advantage"].sign()}
        loss = ppo.compute_loss(agent, episodes, args, earlier)[1]["policy_loss"]
        assert torch.autograd.grad(loss, agent.policy[0].bias)[0].any() != clipped


def test_the_one_line_variant_changes_the_baseline_alone(clone):
    shell(blocks("docs/copying.md", "sh")[1])
    ours, theirs = (metrics(train(script))[0] for script in (hqca, load("mixed.py")))
    assert ours["value_loss"] == theirs["value_loss"] and ours["policy_loss"] != theirs["policy_loss"]


def test_the_documented_sweeps_ask_for_the_saved_curves_and_for_no_others(monkeypatch):
    monkeypatch.setitem(sys.modules, "benchmark.minatar_ids", pytest)  # the tests do not install MinAtar
    demo = [block for block in blocks("README.md", "sh") if "sweep.py" in block]
    echo = 'pip() { :; }; python() { printf "%q " "$@"; echo; }\n'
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
