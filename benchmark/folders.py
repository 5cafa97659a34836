"""How the tools read a run folder, and how they check a path before they write to it."""

import ast
import csv
import hashlib
import json
import math
import os
import shlex
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ("pg", "drl", "cca", "qca", "hqca", "fqca", "pg_reward_model")
FORMAT = 6
MACHINE = ("device", "num_threads", "num_workers", "cuda_graph", "run_dir", "resume")  # these change no result
NO_SOURCE = "unkept"  # stands for the fingerprint of a run that kept no copy of its source

Run = dict[str, Any]


class Damaged(SystemExit):
    """A file cannot be read. Unless it is caught, the tool ends with a line that names the file and the cause."""

    def __init__(self, path: Path, cause: object) -> None:
        self.reason = f"{path} is damaged or is not ours ({cause})"
        super().__init__(f"error: {self.reason}")


def writable(path: Path) -> Path:
    """Make the folder for a file. A path that cannot be written is refused now, before any work is done."""
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise OSError("it is a folder")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OSError("permission denied")
    except OSError as error:
        sys.exit(f"error: cannot write {path}: {error}")
    return path


@cache
def code_of(source: bytes) -> str:
    """A file's code, without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)


def fingerprint(files: Iterable[Path | str]) -> str:
    """A short hash of the code in some files, which an edit to a comment or a docstring does not change."""
    sources = {Path(file).name: Path(file).read_bytes() for file in files if Path(file).suffix == ".py"}
    return hashlib.sha256("".join(sorted(map(code_of, sources.values()))).encode()).hexdigest()[:6]


def kept_sources(folder: Path) -> dict[int, Path]:
    """The copies of a run's source, by the step at which training with each began."""
    return dict(sorted((int(kept.name), kept) for kept in folder.glob("source/*") if kept.name.isdigit()))


def program_of(folder: Path, steps: float) -> str:
    """The fingerprints of the programs that trained a run's first `steps`, joined by +."""
    used = {step: kept for step, kept in kept_sources(folder).items() if step < max(steps, 1)}
    prints = [NO_SOURCE] * (0 not in used) + [fingerprint(kept.iterdir()) for kept in used.values()]
    return "+".join(dict.fromkeys(prints))


def read_rows(folder: Path) -> list[dict[str, float]]:
    """The rows of metrics.csv in the order of their steps, however a spreadsheet has sorted them."""
    path = folder / "metrics.csv"
    try:
        lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
        table = [cells for line in csv.reader(lines, skipinitialspace=True) if any(cells := [*map(str.strip, line)])]
        header, *body = table or [[]]
        if table and not {"global_step", "score"} <= set(header):
            raise ValueError("its first line must name the columns global_step and score, with commas between columns")
        if any(len(cells) != len(header) for cells in body):
            raise ValueError("a row is not as long as the header")
        rows = [{name: float(x or "nan") for name, x in zip(header, cells, strict=True) if name} for cells in body]
        if not all(0 < row["global_step"] < math.inf for row in rows):
            raise ValueError("a row has no global_step")
    except (OSError, ValueError, csv.Error) as error:
        raise Damaged(path, error) from None
    return sorted(rows, key=lambda row: row["global_step"])


def parse_run(text: bytes, path: Path, needs: tuple[str, ...] = ()) -> Run:
    """A run's record in today's format, from an args.json or a line of saved curves."""
    try:
        run = json.loads(text)
        if run["format"] < FORMAT:
            target = shlex.quote(str(path if path.suffix == ".jsonl" else path.parent))
            sys.exit(f"error: {path} is in format {run['format']}: run python benchmark/migrate.py {target}")
        if run["format"] > FORMAT:
            sys.exit(f"error: {path} is in format {run['format']}, from a later release")
        lacking = {"script", *needs} - run.keys() | {"env", "seed", "total_timesteps", "exp_name"} - run["args"].keys()
        if lacking:
            raise KeyError(*lacking)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(path, repr(error)) from None
    return run


def read_run(folder: Path) -> Run:
    """args.json, with the run's `name`, its `program` and its `curves` by column."""
    path = folder / "args.json"
    run, rows = parse_run(path.read_bytes(), path), read_rows(folder)
    curves = {name: [row[name] for row in rows] for name in (rows or [{}])[0]}
    try:
        program = program_of(folder, rows[-1]["global_step"] if rows else 0)
    except (SyntaxError, ValueError) as error:
        raise Damaged(folder / "source", error) from None
    return run | {"name": str(folder), "program": program, "curves": curves}


def read_runs(files: Iterable[Path]) -> list[Run]:
    """The runs that these args.json files belong to. A damaged one is named, and does not stop the others."""
    runs = []
    for file in sorted(files):
        try:
            runs.append(read_run(file.parent))
        except Damaged as error:
            print(f"warning: {error.reason}", file=sys.stderr)
        except OSError as error:
            print(f"warning: {error}", file=sys.stderr)
    return runs
