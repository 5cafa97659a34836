import csv
import importlib.util
import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from folders import SCRIPTS

import envs

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
CPU = torch.device("cpu")
SMALL = {"hidden_size": 8, "num_envs": 2, "total_timesteps": 600, "device": "cpu"}


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=SCRIPTS)
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture
def build():
    """(agent, tasks, args) for a script, with every weight perturbed so that no zero hides a gradient."""

    def build(script, device=CPU, **settings):
        args = script.Args(**{"hidden_size": 16, "num_envs": 8} | settings)
        rewards = args.noise_scale, args.reward_noise, args.reward_scale
        tasks = envs.make(args.env, args.num_envs, device, *rewards, args.env_kwargs)
        agent = script.Agent(tasks.obs_shape, tasks.num_actions, args)
        with torch.no_grad():
            for weight in agent.parameters():
                weight += 0.1 * torch.randn_like(weight)
        return agent.to(device), tasks, args

    return build


def one_step_episodes(script, agent, actions, rewards, states, log_probs, values):
    """Episodes of one step, [1, B], for which the agent is made to give these states, log-probabilities and values."""
    agent.forward = lambda *_: (states, log_probs, values)
    views = torch.zeros(*actions.shape, 5, 5, 3)
    fields = {"observations": views, "next_observations": views, "actions": actions, "rewards": rewards}
    return episodes_of(script, mask=actions >= 0, **fields)


def episodes_of(script, **fields):
    return script.Episodes(*(fields[name] for name in script.Episodes._fields))


def train(script, **settings):
    return script.train(script.Args(**SMALL | settings))


def resume(script, folder, **settings):
    return script.train(script.Args(run_dir=folder, resume=True, **{"device": "cpu"} | settings))


def python(command, **variables):
    """Run one of the repository's files in a fresh process, with these environment variables added."""
    file, *flags = shlex.split(command)
    argv = [sys.executable, ROOT / file, *flags]
    return subprocess.run(argv, capture_output=True, text=True, errors="replace", env=os.environ | variables)


def run_here(command):
    """Run one of the repository's files as a program in this process, which saves importing torch again."""
    file, *flags = shlex.split(command)
    with mock.patch.object(sys, "argv", [file, *flags]):
        runpy.run_path(str(ROOT / file), run_name="__main__")


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def metrics(folder):
    """A run's rows, without empty cells or the one column that depends on the clock."""
    with open(Path(folder) / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    return [{name: float(x) for name, x in row.items() if name != "SPS" and x not in ("", "nan")} for row in rows]


def copy_of(name, path, *edits):
    """A user's copy of a script, with each (old, new) replaced."""
    source = (ROOT / f"{name}.py").read_text(encoding="utf-8")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(source, encoding="utf-8")
    return Path(path).resolve()


def load(path):
    """Import a user's copy of a script."""
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # tyro looks there for the comments on Args
    spec.loader.exec_module(module)
    return module
