"""How the tools load a script, ours or a copy anywhere, and play the agent that it trained."""

import importlib
import importlib.util
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from folders import FORMAT, ROOT, SCRIPTS, code_of, kept_sources
from torch import Tensor

sys.path.insert(0, str(ROOT))
envs = importlib.import_module("envs")


def script(name: str | Path) -> ModuleType:
    """A script by its path, or by its name if it is in the clone or the current folder."""
    stem = str(name).removesuffix(".py")
    for path in (Path(name), ROOT / f"{stem}.py", Path(f"{stem}.py")):
        if path.suffix == ".py" and path.is_file():
            module = load(path.resolve())
            if getattr(module, "FORMAT", None) != FORMAT:
                sys.exit(f"error: {path} is not a script of this release; for a copy of an old one, see CHANGELOG.md")
            return module
    sys.exit(f"error: no script {str(name)!r}: give a path, or one of {', '.join(SCRIPTS)}")


@cache
def load(path: Path) -> ModuleType:
    """The file as a module. Like `python path`, it imports the envs.py beside it, if there is one."""
    if path.parent == ROOT:
        return importlib.import_module(path.stem)
    spec: Any = importlib.util.spec_from_file_location(str(path).replace(".", "_"), path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for a task's module
    with warnings.catch_warnings(action="ignore"):  # a second envs.py registers the same ids
        if path.name != "envs.py" and path.with_name("envs.py").exists():
            sys.modules["envs"] = load(path.with_name("envs.py"))
        try:
            spec.loader.exec_module(module)
        finally:
            sys.modules["envs"] = envs
    return module


@contextmanager
def one_line(module: ModuleType) -> Iterator[None]:
    """Leave with a script's or a task's refusal, as the script's own command line does."""
    try:
        yield
    except (module.RunError, module.envs.TaskError) as error:
        sys.exit(f"error: {error}")


def script_of(folder: Path, path: Path | None) -> ModuleType:
    """The script at `path`, or else the one that a run names. A folder's own copy is run only if the user asks."""
    try:
        name = Path(torch.load(folder / "checkpoint.pt", "cpu", weights_only=True)["script"]).name + ".py"
    except Exception as error:
        sys.exit(f"error: {folder / 'checkpoint.pt'} is missing, damaged or not ours ({type(error).__name__})")
    kept = [source / name for source in kept_sources(folder).values() if (source / name).exists()]
    usable = kept and f"FORMAT = {FORMAT}" in code_of(kept[-1].read_bytes())  # a migrated run's code cannot read it
    advice = f"; the code that trained it is --script {shlex.quote(str(kept[-1]))}" if usable else ""
    found = [place for place in (ROOT / name, Path(name)) if place.exists()]
    if not (path or found):
        sys.exit(f"error: {folder} is from {name}, which is not here: give its path as --script{advice}")
    same = [place for place in found if kept and code_of(place.read_bytes()) == code_of(kept[-1].read_bytes())]
    module = script(path or (same or found)[0])
    if kept and code_of(Path(str(module.__file__)).read_bytes()) != code_of(kept[-1].read_bytes()):
        print(f"note: measuring {module.__file__}, which differs from the run's{advice}")
    return module


def load_agent(folder: Path, module: ModuleType, **changes: Any) -> tuple[Any, Any, Any]:
    """A run's settings with `changes`, its agent, and its task with the statistics held still; all on the CPU."""
    with one_line(module):
        saved = module.read_checkpoint(folder)
        known = {name: value for name, value in saved["args"].items() if hasattr(module.Args, name)}
        args = module.Args(**known | {"device": "cpu"} | changes)
        agent, tasks = module.build(args, saved)
    tasks.learning = False
    return args, agent, tasks


def play(module: ModuleType, agent: Any, tasks: Any) -> dict[str, Tensor]:
    """The fields of the script's own rollout, and those that its siblings keep. No agent is shown the `noise`."""
    observations: list[Tensor] = []
    noises: list[Tensor] = []
    states: list[Tensor] = []

    class Recorded:
        def __getattr__(self, name: str) -> Any:
            return getattr(tasks, name)

        def reset(self) -> Any:
            result = tasks.reset()
            observations.append(result[0])
            return result

        def step(self, actions: Tensor) -> Any:
            result = tasks.step(actions)
            observations.append(result[0])
            noises.append(result[-1]["noise"])
            return result

    with one_line(module):
        if "states" in module.Episodes._fields:
            fields = module.rollout(agent, Recorded())._asdict()
        else:
            with agent.lstm.register_forward_hook(lambda _, __, memory: states.append(memory[0])):
                fields = module.rollout(agent, Recorded())._asdict() | {"states": torch.stack(states)}
    return {"observations": torch.stack(observations), "noise": torch.stack(noises)} | fields


def compute_loss(module: ModuleType, agent: Any, played: dict[str, Tensor], args: Any) -> Any:
    """The script's own loss, logs and estimates, on those fields of `played` that it keeps."""
    return module.compute_loss(agent, module.Episodes(*(played[name] for name in module.Episodes._fields)), args)
