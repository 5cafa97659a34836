"""How the tools load a script, ours or a copy anywhere, and the agent that it trained."""

import importlib.util
import multiprocessing
import shlex
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from folders import FORMAT, ROOT, SCRIPTS, code_of, kept_sources
from torch import Tensor

if str(ROOT) not in sys.path:  # a child process inherits the path, and must keep its order
    sys.path.insert(0, str(ROOT))
BASICS = "observations", "actions", "rewards", "mask"


def find(name: str | Path) -> Path:
    """A script's file, given its path, or its name if it is in the clone or the current folder."""
    stem = str(name).removesuffix(".py")
    for path in (Path(name).expanduser(), ROOT / f"{stem}.py", Path(f"{stem}.py")):
        if path.suffix == ".py" and path.is_file():
            return path.resolve()
    sys.exit(f"error: no script {str(name)!r}: give a path, or one of {', '.join(SCRIPTS)}")


def load(path: Path) -> ModuleType:
    """Import a file. A process has one envs.py: the one beside the first script that it loads, or else the clone's."""
    name = path.stem if path.parent == ROOT else str(path).replace(".", "_")
    if name not in sys.modules:
        if path.parent != ROOT:
            sys.path.insert(0, str(path.parent))  # as `python path` does
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def script(name: str | Path) -> ModuleType:
    """A script of this release, or a copy of one, by its name or path."""
    path = find(name)
    module = load(path)
    if getattr(module, "FORMAT", None) != FORMAT:
        sys.exit(f"error: {path} is not a script of this release; for a copy of an old one, see CHANGELOG.md")
    return module


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def one_line(module: ModuleType) -> Iterator[None]:
    """Exit with one line if a script or its task refuses something, as the script's own command line does."""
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
    """A run's settings with `changes`, its agent and its task, all on the CPU. The task's statistics are frozen."""
    with one_line(module):
        saved = module.read_checkpoint(folder)
        known = {name: value for name, value in saved["args"].items() if hasattr(module.Args, name)}
        args = module.Args(**known | {"device": "cpu"} | changes)
        agent, tasks = module.build(args, saved)
    tasks.learning = False
    return args, agent, tasks


def basics(episodes: Any) -> list[Tensor]:
    """The four fields that every `Episodes` has. If a copy renamed one, it is found by its position."""
    return [getattr(episodes, name, episodes[i]) for i, name in enumerate(BASICS)]


def reward_unit(tasks: Any) -> float:
    """How many of the task's own units were one of the agent's in the latest batch."""
    zero, one = tasks.in_own_units(torch.tensor([[0.0, 1.0]]))[0]
    return float(one - zero)
