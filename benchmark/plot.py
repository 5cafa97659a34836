"""Draw learning curves like the paper's Figures 3, 4 and 6, and print a table, from run folders or saved curves.

    python benchmark/plot.py runs/sweep --out curves.png

Each task has a panel, and each distinct setting has a line. The line is the median over seeds, and the band around it
is the interquartile range.
"""

import json
import math
import re
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, cycle
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from folders import MACHINE, SCRIPTS, Run, parse_run, read_runs, writable
from matplotlib import colormaps
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

TASK = ("env", "env_kwargs", "reward_noise", "noise_scale")
GOALS = {"hvktd": 0.8, "rktd": 0.9, "combinatorial": 8.5}
TITLES = {"hvktd": "High-Variance Key-to-Door", "rktd": "Random Key-to-Door", "combinatorial": "Combinatorial"}
NAMES = {script: script.upper() for script in SCRIPTS} | {"pg_reward_model": "PG + reward model"}
COLOURS = dict(zip(NAMES.values(), ("C0", "C1", "C2", "C3", "C4", "C5", "C6"), strict=True))
SPARE_COLOURS = ["C8", "C9", "black", *map(to_hex, colormaps["tab20b"](range(0, 20, 2)))]
POINTS = 50


@dataclass
class Plot:
    """Draw learning curves and print a table."""

    paths: tyro.conf.Positional[tuple[Path, ...]]  # run folders, folders of them, or .jsonl files from --save
    out: Path = Path("curves.png")  # the file for the figure
    column: str = "score"  # the column of metrics.csv to draw
    each_seed: bool = False  # draw every seed's curve, in place of their median and its band
    goal: float | None = None  # the score that counts as solved; None is 0.8, 0.9 and 8.5 on the paper's three tasks
    steps: float | None = None  # use only this many steps of each run, whether it has finished or not
    same_program: bool = False  # join runs from before and after an edit of the code, if it changes no result
    save: Path | None = None  # also write the curves, their settings and their commits to this .jsonl file


def cut(run: Run, steps: float | None) -> Run:
    """The run as if it had been given at most `steps`: up to its first row at or past that step."""
    if steps is None or steps >= run["args"]["total_timesteps"]:
        return run
    end = np.searchsorted(run["curves"].get("global_step", []), steps) + 1
    curves = {name: values[:end] for name, values in run["curves"].items()}
    return run | {"args": run["args"] | {"total_timesteps": math.ceil(steps)}, "curves": curves, "final": None}


def final_score(run: Run) -> float:
    """The mean score over the last tenth of the run's steps, which is also what a script's last line reports."""
    if run.get("final") is not None:  # `compact` took it from the rows before it averaged them
        return run["final"]
    steps = np.array([0, *run["curves"]["global_step"]])
    return float(np.average(run["curves"]["score"], weights=np.diff(steps.clip(min=0.9 * steps[-1]))))


def compact(run: Run) -> Run:
    """The run with its rows averaged in at most POINTS equal stretches, and the commits that the sweep logged."""
    log = Path(run["name"] + ".log")
    commits = re.findall(r"^commit (\S+)$", log.read_text(errors="replace"), re.M) if log.exists() else []
    curves = {}
    if run["curves"]:
        run = run | {"final": final_score(run)}
        steps = np.array(run["curves"]["global_step"])
        widths = np.diff(steps, prepend=0)  # rows are wider after a run was extended
        _, starts = np.unique((steps - widths / 2) * POINTS // steps[-1], return_index=True)
        for name, values in run["curves"].items():
            means = np.add.reduceat(widths * values, starts) / np.add.reduceat(widths, starts)
            curves[name] = [float(f"{mean:.4g}") for mean in means]
        curves["global_step"] = [int(step) for step in np.maximum.reduceat(steps, starts)]
        curves.pop("episodes", None)  # a count for each row, which no longer applies
    return run | {"curves": curves, "commits": sorted(set(commits))}


def load(paths: tuple[Path, ...], steps: float | None) -> list[Run]:
    """Every finished run under `paths`; the unfinished are named."""
    runs = []
    for path in map(Path.expanduser, paths):
        if path.is_file():
            lines = [line for line in path.read_bytes().splitlines() if line.strip()]
            found = [cut(parse_run(line, path, needs=("name", "program", "curves")), steps) for line in lines]
        else:
            found = [compact(cut(run, steps)) for run in read_runs(path.rglob("args.json"))]
        if not found:
            sys.exit(f"error: no runs in {path}")
        for run in found:
            step, total = run["curves"].get("global_step", [0])[-1], run["args"]["total_timesteps"]
            if step < total:
                print(f"unfinished, left out: {run['name']} ({step:,.0f} of {total:,.0f} steps)", file=sys.stderr)
            else:
                runs.append(run)
    return runs or sys.exit("error: no run has finished")


def group(runs: list[Run], same_program: bool = False) -> dict[tuple[str, str], dict[str, list[Run]]]:
    """{(env, title): {label: runs}}. Runs share a label only if they differ in nothing but the seed."""
    panels: dict[tuple[str, str], dict[str, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    for run in sorted(runs, key=lambda run: (*SCRIPTS, run["script"]).index(run["script"])):
        args = run["args"]
        env = args["env"]
        title = [TITLES.get(env, env), *args["env_kwargs"]]
        title += [f"reward_noise={args['reward_noise']:g}"] * (args["reward_noise"] != 0)
        title += [f"noise_scale={args['noise_scale']:g}"] * (args["noise_scale"] not in (0, 1))  # 0 joins 1's panel
        settings = {key: value for key, value in args.items() if key not in (*MACHINE, *TASK, "seed", "exp_name")}
        settings |= {"script": run["script"], "program": "" if same_program else run["program"]}
        name = NAMES.get(args["exp_name"], args["exp_name"]) + " without noise" * (args["noise_scale"] == 0)
        if "+" in settings["program"]:
            name += ", edited mid-run"
        method = json.dumps([name, json.loads(json.dumps(settings), parse_int=float)], sort_keys=True)
        seeds = panels[env, " ".join(title)][method]
        if seeds.setdefault(args["seed"], run) is not run:
            print(f"same settings and seed as another, left out: {run['name']}", file=sys.stderr)
    return {panel: label(methods) for panel, methods in panels.items()}


def label(methods: dict[str, dict[int, Run]]) -> dict[str, list[Run]]:
    """Label each method by its name, and by the settings in which it differs from others of that name."""
    parsed = [json.loads(method) for method in methods]
    labelled = {}
    for (name, settings), seeds in zip(parsed, methods.values(), strict=True):
        others = [other for other_name, other in parsed if other_name == name]
        keys = [key for key in settings if any(other.get(key) != settings[key] for other in others)]
        shown = (f"{key}={settings[key]}".removesuffix(".0") for key in keys)
        labelled[" ".join([name, *shown])] = list(seeds.values())
    return labelled


def median_interval(values: list[float], form: str) -> str:
    """The median and a 90% confidence interval for it. With fewer than eight values, the interval is their range."""
    ordered = sorted(values)
    n = len(values)
    tails = accumulate(math.comb(n, i) / 2**n for i in range(n))  # the chance that at most i lie below the true median
    k = max(sum(tail < 0.05 for tail in tails) - 1, 0)
    shown = [format(x, form) if x < math.inf else "never" for x in (np.median(ordered), ordered[k], ordered[-1 - k])]
    return "never" if shown[1] == "never" else "{} [{}, {}]".format(*shown)


def steps_to_solve(run: Run, goal: float) -> float:
    """The step at which the curve first reaches `goal`, or infinity if it never does."""
    steps, score = (np.array(run["curves"][name]) for name in ("global_step", "score"))
    return min(steps[score >= goal], default=math.inf)


def summary(runs: list[Run], goal: float | None) -> list[str]:
    """Seeds, steps, the score over the last tenth of the run, and the steps until the curve first reaches `goal`."""
    finals = [final_score(run) for run in runs]
    reached = "" if goal is None else median_interval([steps_to_solve(run, goal) for run in runs], ".2g")
    return [str(len(runs)), f"{runs[0]['args']['total_timesteps']:.2g}", median_interval(finals, ".3g"), reached]


def choose_colours(names: list[str]) -> dict[str, Any]:
    """Each of our scripts has a colour of its own, and PG without noise is grey; every other line gets a spare one."""
    reserved = COLOURS | {"PG without noise": "grey"}
    spare = cycle(SPARE_COLOURS)
    plain = {name: re.sub(r" \w+=.*", "", name) for name in names}  # without the settings
    return {name: reserved.pop(plain[name], None) or next(spare) for name in plain}


def draw(axes: Any, methods: dict[str, list[Run]], column: str, colours: dict[str, Any], each_seed: bool) -> None:
    for name, runs in methods.items():
        if column not in runs[0]["curves"]:
            continue
        x = runs[0]["curves"]["global_step"]
        curves = [np.interp(x, run["curves"]["global_step"], run["curves"][column]) for run in runs]
        text = textwrap.fill(f" {name}, n={len(runs)}", 45).replace("$", r"\$")  # a leading _ would hide it
        if each_seed:
            lines = axes.plot(x, np.transpose(curves), color=colours[name], linewidth=1)
        else:
            low, median, high = np.percentile(curves, [25, 50, 75], axis=0)
            lines = axes.plot(x, median, color=colours[name])
            axes.fill_between(x, low, high, color=colours[name], alpha=0.15, linewidth=0)
        lines[0].set_label(text)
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
    out = writable(plot.out)
    save = plot.save and writable(plot.save)
    panels = group(runs, plot.same_program)
    colours = choose_colours([name for methods in panels.values() for name in methods])
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    height = 3.4 + 0.15 * max(map(len, panels.values()))  # with room for the legend below
    figure = Figure(figsize=(6 * columns, height * rows), layout="constrained")
    print("| task | method | seeds | steps | final score | steps to solve |\n|---|---|---|---|---|---|")
    first: dict[str, Any] = {}  # variants of one task share a scale
    for i, ((env, title), methods) in enumerate(sorted(panels.items()), 1):
        axes = figure.add_subplot(rows, columns, i, sharey=first.get(env))
        first.setdefault(env, axes)
        axes.set_title(title, fontsize="medium", parse_math=False)
        draw(axes, methods, plot.column, colours, plot.each_seed)
        for name, seeds in methods.items():
            goal = GOALS.get(env) if plot.goal is None else plot.goal
            print("|", " | ".join(cell.replace("|", r"\|") for cell in (title, name, *summary(seeds, goal))), "|")
    figure.savefig(out, dpi=110)
    print(f"figure: {out}", file=sys.stderr)
    if save:
        portable = (run | {"name": Path(run["name"]).name} for run in runs)
        save.write_text("".join(json.dumps(run, separators=(",", ":")) + "\n" for run in portable))


if __name__ == "__main__":
    main(tyro.cli(Plot))
