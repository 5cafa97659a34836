"""Redraw the docs' figures, and print their tables, from the curves in benchmark/results/."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import plot
from folders import ROOT
from programs import script

envs = script("pg").envs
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


if __name__ == "__main__":
    draw_tasks()
    for path in sorted(ROOT.glob("benchmark/results/*.jsonl")):
        print(f"\n{path.name}")
        folder = ROOT / ("docs" if path.stem in DRAWN else "runs/figures")
        goal = 0.9 if path.stem.startswith(("lottery", "bf16")) else None
        plot.main(plot.Plot((path,), folder / f"{path.stem}.png", goal=goal))
