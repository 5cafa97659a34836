"""See the luck: play fresh episodes from a run's checkpoint, and draw what its critic makes of them.

    python benchmark/luck.py runs/…

Writes episode.gif and luck.png, and prints the score and whether the baseline keeps more signal than noise. It reads
the estimates that the script's own `compute_loss` returns: `advantage`, and `quantiles`, `level` and `levels` if any.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from folders import read_rows, writable
from matplotlib.figure import Figure
from PIL import Image
from programs import compute_loss, load_agent, play, script, script_of
from scipy import stats

qca = script("qca")
Samples = dict[str, np.ndarray]


@dataclass
class Luck:
    """Play fresh episodes from a checkpoint, and draw the luck in them."""

    run_dir: tyro.conf.Positional[Path]  # a run folder
    script: Path | None = None  # the script to measure; None looks for the run's in the clone and the current folder
    episodes: int = 1024  # how many to play, rounded up to whole batches
    out: Path | None = None  # the folder for the pictures; None is the run's
    seed: int = 2**32 - 1  # seeds the episodes


def sample(module: ModuleType, agent: Any, tasks: Any, args: Any) -> Samples:
    """One batch: figures for each episode's first step, and under `every_…` for all steps played."""
    played = play(module, agent, tasks)
    estimates = compute_loss(module, agent, played, args)[2]
    returns, noise = (qca.discounted_returns(played[name], args.gamma) for name in ("rewards", "noise"))
    found = {"score": tasks.score, "return": returns[0], "noise": noise[0], "value": played["values"][0]}
    if "quantiles" in estimates:
        quantiles = estimates["quantiles"]
        estimates = {"levels": qca.quantile_levels(quantiles).expand_as(quantiles)} | estimates
        if "level" not in estimates:  # drl.py never asks for τ̂: this is Eq. 6 on its critic
            estimates["level"] = qca.luck_level(quantiles, returns)
        every = {"level": estimates["level"], "action": played["actions"], "probs": played["log_probs"].exp()}
        found |= {f"every_{name}": values[played["mask"]] for name, values in every.items()}
    found |= {name: estimates[name][0] for name in ("advantage", "quantiles", "level", "levels") if name in estimates}
    return {name: values.double().numpy() for name, values in found.items()}


def shares_kept(seen: Samples) -> tuple[np.ndarray, np.ndarray]:
    """The first step's advantage regressed on the two parts of Z − V.

    Returns the slopes on the noise and on the signal, then the second less the first, and their standard errors.
    """
    parts = np.stack([seen["noise"], seen["return"] - seen["noise"] - seen["value"], np.ones_like(seen["noise"])], 1)
    weights = np.linalg.pinv(parts)
    residuals = seen["advantage"] - parts @ weights @ seen["advantage"]
    contrasts = np.array([[1, 0, 0], [0, 1, 0], [-1, 1, 0]]) @ weights
    return contrasts @ seen["advantage"], np.linalg.norm(contrasts * residuals, axis=1)  # White's: the tails differ


def verdict(seen: Samples) -> str:
    if not seen["noise"].any():
        return "no verdict: the task reports no reward noise"
    if np.ptp(seen["score"]) == 0:
        return "no verdict: every episode had the same score, so there is no signal to keep"
    (noise, signal, lead), errors = shares_kept(seen)
    noise_margin, signal_margin, margin = 1.96 * errors
    if lead > margin + 0.01:
        finding = "keeps more of the signal than of the noise"
    elif lead < -margin - 0.01:
        finding = "does harm: it keeps less of the signal than of the noise"
    elif margin < 0.1:
        finding = "does not separate luck from skill: it keeps about as much of each"
    else:
        finding = "may or may not separate luck from skill: play more --episodes"
    if signal + signal_margin < 0.5:
        finding += "; it takes most of the signal away"
    return (
        f"the first step's advantage keeps {noise:.2f} ± {noise_margin:.2f} of the noise "
        f"and {signal:.2f} ± {signal_margin:.2f} of the signal\nverdict: the baseline {finding}"
    )


def report_score(scores: np.ndarray, tasks: Any, folder: Path) -> None:
    """The score, and a warning if these episodes are not like the ones that the agent last trained on."""
    margin = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    print(f"score {scores.mean():.3f} ± {margin:.3f} (95% interval, {len(scores)} episodes)")
    env = getattr(getattr(tasks, "task", None), "copies", [None])[0]
    while isinstance(env, gym.Wrapper):
        if any(isinstance(value, gym.wrappers.utils.RunningMeanStd) for value in vars(env).values()):
            print(
                f"warning: no checkpoint holds the statistics of {env.class_name()}, so this is not the trained score"
            )
        env = env.env
    trained = [row["score"] for row in read_rows(folder)[-25:]]
    if len(trained) == 25 and scores.mean() + 2 * margin < min(trained):
        print(f"warning: training ended at {np.mean(trained):.3f}; does the task or a wrapper keep state of its own?")


def draw(seen: Samples) -> Figure:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    fit, histogram, truth = figure.subplots(1, 3)
    fit.plot(np.linspace(0, 1, len(seen["return"])), np.sort(seen["return"]), color="grey", label="returns that came")
    low, median, high = np.percentile(seen["quantiles"], [25, 50, 75], axis=0)
    spread = [median - low, high - median]
    fit.errorbar(seen["levels"].mean(0), median, spread, fmt="o", label="learned, median and IQR")
    fit.set(title="Quantiles on the first step", xlabel="τ", ylabel="return, in the units that the agent learns")
    fit.legend()

    # Actions are taken in different states, so their histograms differ anyway. The dotted one allows for that: it
    # counts every step, weighted by π(a | x), and is what the solid one would be if τ̂ knew nothing of the action.
    levels = seen["every_level"]
    for action in np.unique(seen["every_action"]).astype(int):
        style = {"bins": np.linspace(0, 1, 12), "density": True, "histtype": "step", "color": f"C{action}"}
        chosen = levels[seen["every_action"] == action]
        weights = seen["every_probs"][:, action]
        gap = chosen.mean() - np.average(levels, weights=weights)
        histogram.hist(chosen, label=f"action {action}: mean {gap:+.3f} from dotted", **style)
        histogram.hist(levels, weights=weights, linestyle=":", **style)
    histogram.set(title="τ̂ by action (dotted: if it held no skill)", xlabel="τ̂", ylabel="density")
    histogram.legend(fontsize="x-small")

    if seen["noise"].any():
        truth.plot(seen["noise"], seen["level"], ".", markersize=3, alpha=0.4)
        truth.set_title(f"Luck and true noise: rank correlation {stats.spearmanr(seen['noise'], seen['level'])[0]:.3f}")
    else:
        truth.set_title("This task reports no reward noise")
    truth.set(xlabel="the task's noise in the return", ylabel="τ̂ on the first step")
    return figure


def animate(module: ModuleType, folder: Path, trained_on: Any, args: Any, path: Path) -> str:
    copies = getattr(getattr(trained_on, "task", None), "copies", [])
    rendered = ["render_mode=rgb_array" for env in copies[:1] if "rgb_array" in env.metadata.get("render_modes", ())]
    _, agent, tasks = load_agent(folder, module, num_envs=1, env_kwargs=(*args.env_kwargs, *rendered))
    pictures = []
    observe = tasks.observe

    def filming() -> torch.Tensor:
        pictures.append(tasks.picture())
        return observe()

    tasks.observe = filming
    try:
        play(module, agent, tasks)
    except gym.error.DependencyNotInstalled as error:
        return f"no animation: {error}"
    if pictures[0] is None:
        return "no animation: the task does not render to rgb_array"
    # Some tasks draw in floats from 0 to 1. A long episode is thinned to 500 frames.
    kept = pictures[:: math.ceil(len(pictures) / 500)]
    frames = [Image.fromarray(np.uint8(x * 255 if x.dtype.kind == "f" and x.max() <= 1 else x)) for x in kept]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=min(120, 10_000 // len(frames)), loop=0)
    return f"animation: {path}"


@torch.no_grad()
def main(options: Luck) -> None:
    if not 2 <= options.episodes <= 100_000:
        sys.exit("error: --episodes must be between 2 and 100,000")
    module = script_of(options.run_dir, options.script)
    args, agent, tasks = load_agent(options.run_dir, module)
    torch.manual_seed(options.seed)
    film, picture = (writable((options.out or options.run_dir) / name) for name in ("episode.gif", "luck.png"))
    batches = [sample(module, agent, tasks, args) for _ in range(math.ceil(options.episodes / tasks.num_envs))]
    seen = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    print(animate(module, options.run_dir, tasks, args, film))
    if "quantiles" in seen:
        draw(seen).savefig(picture, dpi=100)
        print(f"luck: {picture}")
    else:
        print(f"no luck picture: {module.SCRIPT}.py returns no quantiles")
    report_score(seen["score"], tasks, options.run_dir)
    print(verdict(seen))


if __name__ == "__main__":
    main(tyro.cli(Luck))
