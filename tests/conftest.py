import csv
import importlib
from pathlib import Path

import pytest
import torch

import envs

ROOT = Path(__file__).parents[1]
SCRIPTS = ["pg", "drl", "cca", "qca", "hqca", "fqca"]
CPU = torch.device("cpu")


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
        tasks = envs.make(args.env, args.num_envs, device, args.noise_scale, args.reward_noise, None, args.env_kwargs)
        agent = script.Agent(tasks.obs_shape, tasks.num_actions, args)
        with torch.no_grad():
            for weight in agent.parameters():
                weight += 0.1 * torch.randn_like(weight)
        return agent.to(device), tasks, args

    return build


def metrics(folder):
    """A run's rows, without the one column that depends on the clock."""
    with open(Path(folder) / "metrics.csv") as file:
        return [{name: float(value) for name, value in row.items() if name != "SPS"} for row in csv.DictReader(file)]
