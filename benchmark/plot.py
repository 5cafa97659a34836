"""Learning curves (the paper's Figures 3, 4 and 6) and a table, from run folders or saved curves.

    python benchmark/plot.py runs/sweep --out curves.png

Each task has a panel and each distinct setting a line: the median over seeds, in a band of the interquartile range.
"""

import json
import math
import re
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from folders import ADDED, MACHINE, SCRIPTS, read_run, writable
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from scipy import stats

Run = dict[str, Any]
TASK = ("env", "env_kwargs", "reward_noise", "noise_scale")
GOALS = {"hvktd": 0.8, "rktd": 0.9, "combinatorial": 8.5}
TITLES = {"hvktd": "High-Variance Key-to-Door", "rktd": "Random Key-to-Door", "combinatorial": "Combinatorial"}
POINTS = 50


@dataclass
class Plot:
    """Draw learning curves and print a table."""

    paths: tyro.conf.Positional[tuple[Path, ...]]  # run folders, folders of them, or .jsonl files from --save
    out: Path = Path("curves.png")  # the figure
    column: str = "score"  # what to draw, of the columns of metrics.csv
    goal: float | None = None  # the score that counts as solved; None is 0.8, 0.9 and 8.5 on the paper's three tasks
    steps: float | None = None  # cut longer runs, finished or not, at this step; None is no cut
    save: Path | None = None  # also write the curves, their settings and their commits to this .jsonl file


def cut(run: Run, steps: float | None) -> Run:
    """The run as if it had been given at most `steps`: up to its first row at or past that step."""
    if steps is None or steps >= run["args"]["total_timesteps"]:
        return run
    end = np.searchsorted(run["curves"].get("global_step", []), steps) + 1
    curves = {name: values[:end] for name, values in run["curves"].items()}
    return run | {"args": run["args"] | {"total_timesteps": math.ceil(steps)}, "curves": curves}


def compact(run: Run) -> Run:
    """The run with its rows averaged in at most POINTS equal stretches, and the commits that the sweep logged."""
    log = Path(run["name"] + ".log")
    commits = re.findall(r"^commit (\S+)$", log.read_text(errors="replace"), re.M) if log.exists() else []
    curves = {}
    if run["curves"]:
        steps = np.array(run["curves"]["global_step"])
        widths = np.diff(steps, prepend=0)  # rows are wider after a run was extended
        stretch = (steps - widths / 2) * POINTS // steps[-1]
        parts = [stretch == i for i in np.unique(stretch)]
        for name, values in run["curves"].items():
            means = (np.average(np.array(values)[part], weights=widths[part]) for part in parts)
            curves[name] = [float(f"{mean:.4g}") for mean in means]
        curves["global_step"] = [int(steps[part][-1]) for part in parts]
    return run | {"curves": curves, "commits": sorted(set(commits))}


def load(paths: tuple[Path, ...], steps: float | None) -> list[Run]:
    """Every finished run under `paths`; the unfinished are named."""
    runs = []
    for path in paths:
        if path.is_file() and path.suffix == ".jsonl":
            found = [cut(json.loads(line), steps) for line in path.read_text().splitlines() if line.strip()]
        else:
            found = [compact(cut(read_run(file.parent), steps)) for file in sorted(path.rglob("args.json"))]
        if not found:
            sys.exit(f"error: no runs in {path}")
        for run in found:
            step, total = run["curves"].get("global_step", [0])[-1], run["args"]["total_timesteps"]
            if step < total:
                print(f"unfinished, left out: {run['name']} ({step:,} of {total:,} steps)", file=sys.stderr)
            else:
                runs.append(run)
    return runs or sys.exit("error: no run has finished")


def group(runs: list[Run]) -> dict[tuple[str, str], dict[str, list[Run]]]:
    """{(env, title): {label: runs}}. Runs share a label only if all their settings but the seed are equal."""
    panels: dict[tuple[str, str], dict[str, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    for run in sorted(runs, key=lambda run: (*SCRIPTS, run["script"]).index(run["script"])):
        args = ADDED | run["args"]
        title = [TITLES.get(args["env"], args["env"]), *args["env_kwargs"]]
        title += [f"reward_noise={args['reward_noise']:g}"] * (args["reward_noise"] != 0)
        title += [f"noise_scale={args['noise_scale']:g}"] * (args["noise_scale"] not in (0, 1))  # 0 joins 1's panel
        settings = {key: value for key, value in args.items() if key not in (*MACHINE, *TASK, "seed")}
        name = run["script"].upper()
        if settings.pop("hindsight", "full") == "surprise":  # ours must never pass under the paper's name
            name += " with surprises" + " (format 1)" * (run["format"] == 1)  # which read them with an LSTM
        name += " without noise" * (args["noise_scale"] == 0)
        seeds = panels[args["env"], " ".join(title)][json.dumps([name, settings], sort_keys=True)]
        if seeds.setdefault(args["seed"], run) is not run:
            print(f"same settings and seed as another, left out: {run['name']}", file=sys.stderr)
    return {panel: label(methods) for panel, methods in panels.items()}


def label(methods: dict[str, dict[int, Run]]) -> dict[str, list[Run]]:
    """Name each method by its script and by the settings in which it differs from that script's other methods."""
    parsed, labelled = [json.loads(method) for method in methods], {}
    for (name, settings), seeds in zip(parsed, methods.values(), strict=True):
        others = [other for other_name, other in parsed if other_name == name]
        keys = [key for key in settings if any(other.get(key) != settings[key] for other in others)]
        labelled[" ".join([name, *(f"{key}={settings[key]}" for key in keys)])] = list(seeds.values())
    return labelled


def median_interval(values: list[float], form: str) -> str:
    """The median, and the narrowest order statistics that hold the true one 90% of the time (all, below 5 seeds)."""
    ordered = sorted(values)
    k = max(int(stats.binom.ppf(0.05, len(values), 0.5)) - 1, 0)
    shown = [format(x, form) if x < math.inf else "never" for x in (np.median(ordered), ordered[k], ordered[-1 - k])]
    return "never" if shown[1] == "never" else "{} [{}, {}]".format(*shown)


def summary(runs: list[Run], goal: float | None) -> list[str]:
    """Seeds, steps, the score over the last tenth of the run, and the steps until the curve first reaches `goal`."""
    finals, solved = [], []
    for run in runs:
        steps, score = (np.array(run["curves"][name]) for name in ("global_step", "score"))
        finals.append(score[steps > 0.9 * steps[-1]].mean())
        solved.append(min(steps[score >= (math.inf if goal is None else goal)], default=math.inf))
    reached = "" if goal is None else median_interval(solved, ".2g")
    return [str(len(runs)), f"{runs[0]['args']['total_timesteps']:.2g}", median_interval(finals, ".3g"), reached]


def draw(axes: Any, methods: dict[str, list[Run]], column: str) -> None:
    drawn: dict[str, int] = defaultdict(int)
    for name, runs in sorted(methods.items(), key=lambda method: "surprises" in method[0]):  # solid is the paper's
        if column not in runs[0]["curves"]:
            continue
        x, script = runs[0]["curves"]["global_step"], runs[0]["script"]
        curves = [np.interp(x, run["curves"]["global_step"], run["curves"][column]) for run in runs]
        low, median, high = np.percentile(curves, [25, 50, 75], axis=0)
        colour = "grey" if "without noise" in name else f"C{(*SCRIPTS, script).index(script)}"
        style = ["-", "--", ":", "-."][drawn[colour] % 4]
        drawn[colour] += 1
        axes.plot(x, median, style, color=colour, label=textwrap.fill(f"{name}, n={len(runs)}", 45))
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="environment steps", ylabel=column)
    axes.ticklabel_format(axis="x", scilimits=(0, 0))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, fontsize="x-small", frameon=False)


def main(plot: Plot) -> None:
    if plot.steps is not None and not 1 <= plot.steps < math.inf:
        sys.exit(f"error: --steps must be finite and at least 1, not {plot.steps}")
    runs = load(plot.paths, plot.steps)
    if not any(plot.column in run["curves"] for run in runs):
        sys.exit(f"error: no run has a column {plot.column!r}; the first has {', '.join(runs[0]['curves'])}")
    formats = FigureCanvasBase.get_supported_filetypes()
    if plot.out.suffix[1:].lower() not in formats:
        sys.exit(f"error: --out must end in one of .{', .'.join(formats)}")
    for path in filter(None, (plot.out, plot.save)):
        writable(path)
    panels = group(runs)
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6 * columns, 4 * rows), layout="constrained")
    print("| task | method | seeds | steps | final score | steps to solve |\n|---|---|---|---|---|---|")
    first: dict[str, Any] = {}  # variants of one task share a scale
    for i, ((env, title), methods) in enumerate(sorted(panels.items()), 1):
        axes = figure.add_subplot(rows, columns, i, sharey=first.get(env))
        first.setdefault(env, axes)
        axes.set_title(title, fontsize="medium", parse_math=False)
        draw(axes, methods, plot.column)
        for name, seeds in methods.items():
            goal = GOALS.get(env) if plot.goal is None else plot.goal
            print("|", " | ".join([title.replace("|", r"\|"), name, *summary(seeds, goal)]), "|")
    figure.savefig(plot.out, dpi=110)
    print(f"figure: {plot.out}", file=sys.stderr)
    if plot.save:
        portable = (run | {"name": Path(run["name"]).name, "args": run["args"] | {"run_dir": None}} for run in runs)
        plot.save.write_text("".join(json.dumps(run, separators=(",", ":")) + "\n" for run in portable))


if __name__ == "__main__":
    main(tyro.cli(Plot))
