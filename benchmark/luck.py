"""See the luck: play fresh episodes from a run's checkpoint, and draw what its critic makes of them.

    python benchmark/luck.py runs/…

Prints the score and what the advantage keeps of noise and of signal, and writes episode.gif and luck.png.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import tyro
from folders import envs, load_agent, make_tasks, play, script, writable
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats
from torch import Tensor

qca = script("qca")


@dataclass
class Luck:
    """Play fresh episodes from a checkpoint, and draw the luck in them."""

    run_dir: tyro.conf.Positional[Path]  # a run folder
    episodes: int = 1024  # how many to play
    out: Path | None = None  # the folder for the pictures; None is the run's
    seed: int = 2**32 - 1  # seeds the episodes


def critic_view(module: ModuleType, agent: Any, episodes: Any, args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The taken action's quantiles [T, B, m], their levels, and τ̂ [T, B], as the script's own loss has them."""
    name = next((name for name in ("luck_baseline", "uneven_luck_baseline") if hasattr(module, name)), None)
    if name:
        with mock.patch.object(module, name, wraps=getattr(module, name)) as baseline:
            module.compute_loss(agent, episodes, args)
        quantiles, *uneven, _, level = baseline.call_args.args
    else:
        quantiles, uneven, level = agent.quantiles(episodes.states, episodes.values), [], None
    own = quantiles.take_along_dim(episodes.actions[..., None, None], -2).squeeze(-2)
    if level is None:  # drl.py never asks for τ̂: this is Eq. 6 on its critic
        level = qca.luck_level(own, qca.discounted_returns(episodes.rewards, args.gamma))
    return own, uneven[0] if uneven else qca.quantile_levels(own).expand_as(own), level


def shares_kept(advantage: Tensor, episodes: Any, noise: Tensor, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """The first step's advantage regressed on the two parts of Z − V, noise and signal: slopes and standard errors."""
    returns, luck = (qca.discounted_returns(x, gamma)[0] for x in (episodes.rewards, noise))
    parts = torch.stack([luck, returns - luck - episodes.values[0], torch.ones_like(luck)], 1).double().numpy()
    weights, target = np.linalg.pinv(parts), advantage[0].double().numpy()
    slopes = weights @ target
    return slopes[:2], np.linalg.norm(weights * (target - parts @ slopes), axis=1)[:2]  # White's: the tails differ


def draw(own: Tensor, levels: Tensor, level: Tensor, episodes: Any, noise: Tensor, args: Any) -> Figure:
    returns, luck = (
        qca.discounted_returns(x, args.gamma)[0].numpy() / args.reward_scale for x in (episodes.rewards, noise)
    )
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    fit, histogram, truth = figure.subplots(1, 3)
    fit.plot(np.linspace(0, 1, len(returns)), np.sort(returns), color="grey", label="returns that came")
    low, median, high = np.percentile(own[0].numpy() / args.reward_scale, [25, 50, 75], axis=0)
    fit.errorbar(levels[0].mean(0), median, [median - low, high - median], fmt="o", label="learned, median and IQR")
    fit.set(title="Quantiles on the first step", xlabel="τ", ylabel="return")
    fit.legend()

    # Actions are taken in different states, so their histograms differ anyway. The dotted one allows for that: it
    # counts every step, weighted by π(a | x), and is what the solid one would be if τ̂ knew nothing of the action.
    actions, probs, seen = (x[episodes.mask].numpy() for x in (episodes.actions, episodes.log_probs.exp(), level))
    for action in np.unique(actions):
        style = {"bins": np.linspace(0, 1, 12), "density": True, "histtype": "step", "color": f"C{action}"}
        chosen, weights = seen[actions == action], probs[:, action]
        gap = chosen.mean() - np.average(seen, weights=weights)
        histogram.hist(chosen, label=f"action {action}: mean {gap:+.3f} from dotted", **style)
        histogram.hist(seen, weights=weights, linestyle=":", **style)
    histogram.set(title="τ̂ by action (dotted: if it held no skill)", xlabel="τ̂", ylabel="density")
    histogram.legend(fontsize="x-small")

    if luck.any():
        truth.plot(luck, level[0], ".", markersize=3, alpha=0.4)
        truth.set_title(f"Luck and true noise: rank correlation {stats.spearmanr(luck, level[0])[0]:.3f}")
    else:
        truth.set_title("This task reports no reward noise")
    truth.set(xlabel="the task's noise in the return", ylabel="τ̂ on the first step")
    return figure


def animate(module: ModuleType, agent: Any, args: Any, path: Path) -> str:
    hosted = args.env not in envs.TASKS
    if hosted and "rgb_array" not in make_tasks(args, 1).copies[0].metadata.get("render_modes", ()):
        return "no animation: the task does not render to rgb_array"
    tasks = make_tasks(args, 1, *["render_mode=rgb_array"] * hosted)
    frames, observe = [], tasks.observe

    def filming() -> Tensor:
        frames.append(Image.fromarray(tasks.picture()))
        return observe()

    tasks.observe = filming
    try:
        module.rollout(agent, tasks)
    except gym.error.DependencyNotInstalled as error:
        return f"no animation: {error}"
    frames[0].save(
        path, save_all=True, append_images=frames[1:], duration=max(20, min(120, 10_000 // len(frames))), loop=0
    )
    return f"animation: {path}"


@torch.no_grad()
def main(options: Luck) -> None:
    if not 2 <= options.episodes <= 100_000:
        sys.exit("error: --episodes must be between 2 and 100,000")
    module, args, agent = load_agent(options.run_dir)
    film, picture = (writable((options.out or options.run_dir) / name) for name in ("episode.gif", "luck.png"))
    torch.manual_seed(options.seed)
    tasks = make_tasks(args, options.episodes)
    episodes, noise = play(module, agent, tasks)
    scores = tasks.score.double().numpy()
    margin = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    print(f"score {scores.mean():.3f} ± {margin:.3f} (95% interval, {len(scores)} episodes)")
    if noise.any() and np.ptp(scores) > 0:
        slopes, errors = shares_kept(module.compute_loss(agent, episodes, args)[1], episodes, noise, args.gamma)
        kept = [f"{slope:.2f} ± {1.96 * error:.2f}" for slope, error in zip(slopes, errors, strict=True)]
        print("the first step's advantage keeps {} of the noise and {} of the signal".format(*kept))
    print(animate(module, agent, args, film))
    if hasattr(agent, "quantiles"):
        draw(*critic_view(module, agent, episodes, args), episodes, noise, args).savefig(picture, dpi=100)
        print(f"luck: {picture}")
    else:
        print(f"no luck picture: {module.__name__}.py has no quantile critic")


if __name__ == "__main__":
    main(tyro.cli(Luck))
