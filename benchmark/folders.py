"""How the tools read a run folder, and where they may write."""

import ast
import csv
import hashlib
import json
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
MACHINE = ("device", "num_threads", "num_workers", "cuda_graph", "run_dir", "resume")  # no part of an experiment
NO_SOURCE = "unkept"  # the program of a migrated run

Run = dict[str, Any]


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


@cache
def code_of(source: bytes) -> str:
    """What a file does, without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)


def fingerprint(files: Iterable[Path | str]) -> str:
    """A short name for a program: the same for two sets of files whose code is the same."""
    sources = {Path(file).name: Path(file).read_bytes() for file in files if Path(file).suffix == ".py"}
    return hashlib.sha256("".join(sorted(map(code_of, sources.values()))).encode()).hexdigest()[:6]


def kept_sources(folder: Path) -> dict[int, Path]:
    """The copies of a run's source, by the step at which each took over."""
    return dict(sorted((int(kept.name), kept) for kept in folder.glob("source/*") if kept.name.isdigit()))


def program_of(folder: Path, steps: float) -> str:
    """The fingerprints of the programs that trained a run's first `steps`, joined by +."""
    used = {step: kept for step, kept in kept_sources(folder).items() if step < max(steps, 1)}
    prints = [NO_SOURCE] * (0 not in used) + [fingerprint(kept.iterdir()) for kept in used.values()]
    return "+".join(dict.fromkeys(prints))


def read_rows(folder: Path) -> list[dict[str, float]]:
    """The whole rows of metrics.csv; a running or killed run may have none, or half of one."""
    path = folder / "metrics.csv"
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        rows = list(csv.DictReader(filter(str.strip, text.splitlines()), skipinitialspace=True))
        if rows and not text.endswith("\n") and not list(rows[-1].values())[-1]:
            rows.pop()
        if not all(None not in (*row, *row.values()) and row.keys() >= {"global_step", "score"} for row in rows):
            raise ValueError("it needs commas, the columns global_step and score, and rows as long as its header")
        return [{name: float(value or "nan") for name, value in row.items()} for row in rows if row["global_step"]]
    except (ValueError, csv.Error) as error:
        sys.exit(f"error: {path} is damaged or is not ours ({error}); --resume writes a run's afresh")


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
        sys.exit(f"error: {path} is damaged or is not ours ({error!r})")
    return run


def read_run(folder: Path) -> Run:
    """args.json, with the run's `name`, its `program` and its `curves` by column."""
    path = folder / "args.json"
    run, rows = parse_run(path.read_bytes(), path), read_rows(folder)
    curves = {name: [row[name] for row in rows] for name in (rows or [{}])[0]}
    try:
        program = program_of(folder, rows[-1]["global_step"] if rows else 0)
    except SyntaxError as error:
        sys.exit(f"error: a file in {folder / 'source'} is damaged ({error})")
    return run | {"name": str(folder), "program": program, "curves": curves}
