"""Redraw the docs' figures, and print their tables, from the curves in benchmark/results/."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import plot
from folders import ROOT
from programs import script

envs = script("pg").envs
RESULTS = ROOT / "benchmark/results"
DRAWN = ("hvktd", "rktd", "cca-control", "combinatorial", "lottery", "reward-model")  # the rest are tables


def draw_tasks() -> None:
    figure = Figure(figsize=(12, 2.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3, width_ratios=(25, 25, 11)), envs.TASKS, strict=True):
        tasks = envs.make(name, 1, "cpu")
        tasks.reset(seed=1)
        if name == "combinatorial":  # the answer square appears with the first pickup
            tasks.board[0, tasks.answer_cell] = envs.ANSWER + 60
        axes.imshow(tasks.picture()[16:-16, 16:-16])
        axes.set_title(f"{plot.TITLES[name]} ({name})", fontsize="medium")
        axes.set_axis_off()
    figure.savefig(ROOT / "docs/tasks.png", dpi=90, bbox_inches="tight")


def draw_method() -> None:
    """The example of docs/method.md."""
    qca = script("qca")
    quantiles, probs = torch.tensor([[-8.0, -4, 0, 4, 8], [-6.0, -2, 2, 6, 10]]), torch.tensor([0.75, 0.25])
    episode_return = torch.tensor(-3.0)
    levels, level = qca.quantile_levels(quantiles), qca.luck_level(quantiles[1], episode_return)
    baseline = qca.luck_baseline(quantiles, probs, level)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes: Any = figure.subplots()
    axes.plot(levels, quantiles[1], "o-", label="right, the action taken")
    axes.plot(levels, probs @ quantiles, "o--", color="grey", label="averaged over the policy")
    axes.plot(levels, quantiles[0], "o-", label="left")
    axes.plot([0, level, level], [episode_return, episode_return, -10], ":", color="black")
    axes.plot([level, level], [baseline, episode_return], color="C3", linewidth=4, solid_capstyle="butt")
    axes.text(0.01, episode_return + 0.3, f"return {episode_return:g}")
    axes.text(level + 0.01, -9.6, f"luck level {level:g}")
    middle, line = (episode_return + baseline) / 2, {"arrowstyle": "-", "color": "C3"}
    axes.annotate(f"advantage {episode_return - baseline:g}", (level, middle), (0.45, -6), arrowprops=line, color="C3")
    axes.set(xlim=(0, 1), ylim=(-10, 11), xticks=levels, xlabel="quantile level", ylabel="return")
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/method.png", dpi=100)


def draw_collapses() -> None:
    """HQCA on Random Key-to-Door, with a panel for each seed."""
    runs = [run for run in plot.load((RESULTS / "rktd.jsonl",), None) if run["script"] == "hqca"]
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    for axes, run in zip(figure.subplots(1, len(runs), sharey=True), runs, strict=True):
        axes.plot(run["curves"]["global_step"], run["curves"]["score"], color=plot.COLOURS["HQCA"])
        axes.set(title=f"seed {run['args']['seed']}", xlabel="environment steps", ylabel="score", ylim=(0, 1))
        axes.label_outer()
    figure.savefig(ROOT / "docs/collapse.png", dpi=90)


def draw_noise() -> None:
    """The steps to solve Random Key-to-Door at each amount of noise: a dot for each seed, and a line of medians."""
    noises = np.array([0, 0.5, 1, 2])
    never = 2.5e8  # the height at which an unsolved seed is drawn, above the longest run's 1.5e8 steps
    steps: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in plot.load((RESULTS / "noise.jsonl",), None):
        if run["args"]["seed"] < 1000:  # the others are for tuning
            solved = min(plot.steps_to_solve(run, plot.GOALS["rktd"]), never)
            steps[plot.NAMES[run["script"]]][run["args"]["noise_scale"]].append(solved)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes: Any = figure.subplots()
    shifts = np.linspace(-0.045, 0.045, len(steps))  # so that no method's dots hide another's
    for shift, (name, by_noise) in zip(shifts, steps.items(), strict=True):
        medians = [np.median(by_noise.get(noise, np.nan)) for noise in noises]  # NaN leaves a gap in the line
        axes.plot(shift + noises, medians, "o-", color=plot.COLOURS[name], label=name)
        for noise, seeds in by_noise.items():
            axes.plot([shift + noise] * len(seeds), seeds, ".", color=plot.COLOURS[name], alpha=0.5)
    axes.set(xlabel="--noise-scale", ylabel="steps to reach a score of 0.9", xticks=noises, yscale="log")
    axes.set_yticks((3e6, 1e7, 3e7, 1e8, never), ("3e6", "1e7", "3e7", "1e8", "never"))
    axes.minorticks_off()
    axes.axhline(1.5e8, color="grey", linestyle=":", label="the paper's budget")
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/noise.png", dpi=100)


if __name__ == "__main__":
    draw_tasks()
    draw_method()
    draw_collapses()
    draw_noise()
    for path in sorted(RESULTS.glob("*.jsonl")):
        print(f"\n{path.name}")
        folder = ROOT / ("docs" if path.stem in DRAWN else "runs/figures")
        goal = 0.9 if path.stem.startswith(("lottery", "bf16")) else None
        plot.main(plot.Plot((path,), folder / f"{path.stem}.png", goal=goal, same_program=True))
