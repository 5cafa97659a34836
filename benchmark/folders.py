"""Where the benchmarks find the scripts, how they read a run folder, and where they may write."""

import csv
import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
envs = importlib.import_module("envs")

SCRIPTS = ("pg", "drl", "cca", "qca", "hqca", "fqca")
MACHINE = ("device", "num_threads", "cuda_graph", "run_dir", "resume")  # settings that are no part of an experiment
ADDED = {"discount_gradient": True, "explore_coef": 0.0, "explore_steps": 1e7}  # in format 3, and what older runs had


def script(name: str) -> ModuleType:
    """A script by name: one of ours, or a copy that lies beside them."""
    name = name.removesuffix(".py")
    if not (name.isidentifier() and (ROOT / f"{name}.py").exists()) or name == "envs":
        sys.exit(f"error: no script {name!r} in {ROOT}; ours are {', '.join(SCRIPTS)}")
    return importlib.import_module(name)


def writable(path: Path) -> Path:
    """Make the folder for a file, and refuse now a path that would fail once the work is done."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise OSError("it is a folder")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OSError("permission denied")
    except OSError as error:
        sys.exit(f"error: cannot write {path}: {error}")
    return path


def read_rows(folder: Path) -> list[dict[str, float]]:
    """The whole rows of metrics.csv; a running or killed run may have none, or half of one."""
    path = folder / "metrics.csv"
    lines = path.read_text("utf-8-sig").split("\n")[:-1] if path.exists() else []
    return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(lines)]


def read_run(folder: Path) -> dict[str, Any]:
    """args.json, with the run's `name` and its `curves` by column."""
    try:
        rows, run = read_rows(folder), json.loads((folder / "args.json").read_text())
    except (ValueError, TypeError) as error:
        sys.exit(f"error: {folder} has a damaged args.json or metrics.csv ({error}); --resume writes both afresh")
    return run | {"name": str(folder), "curves": {name: [row[name] for row in rows] for name in (rows or [{}])[0]}}


def load_agent(folder: Path) -> tuple[ModuleType, Any, Any]:
    """The script, its settings and the trained agent, on the CPU."""
    path = folder / "checkpoint.pt"
    if not path.exists():
        sys.exit(f"error: {folder} is not a run folder: it has no checkpoint.pt")
    try:
        name = torch.load(path, "cpu", weights_only=True)["script"]
    except Exception as error:
        sys.exit(f"error: {path} is damaged ({type(error).__name__})")
    module = script(name)
    args, saved = module.settle(module.Args(run_dir=str(folder), resume=True, device="cpu"))
    tasks = make_tasks(args, 1)
    agent = module.Agent(tasks.obs_shape, tasks.num_actions, args)
    agent.load_state_dict(saved["agent"], strict=saved["format"] > 1)
    return module, args, agent


def make_tasks(args: Any, num_envs: int, *kwargs: str) -> Any:
    """A run's task, on the CPU."""
    try:
        settings = args.noise_scale, args.reward_noise, args.reward_scale, (*args.env_kwargs, *kwargs)
        return envs.make(args.env, num_envs, torch.device("cpu"), *settings)
    except envs.TaskError as error:
        sys.exit(f"error: {error}")


def play(module: ModuleType, agent: Any, tasks: Any) -> tuple[Any, torch.Tensor]:
    """The script's own rollout, and beside it the task's true reward noise, [T, B], which no agent is shown."""
    noise, step = [], tasks.step

    def noting(actions: torch.Tensor) -> Any:
        result = step(actions)
        noise.append(result[-1]["noise"])
        return result

    tasks.step = noting
    episodes = module.rollout(agent, tasks)
    tasks.step = step
    return episodes, torch.stack(noise)
