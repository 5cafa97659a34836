"""Play fresh episodes from a run's checkpoint, and show what the agent counts as luck.

    python benchmark/luck.py runs/… --against KEY --save steps.csv

It writes episode.gif and luck.png, and prints the score and whether the baseline keeps more signal than noise. The
estimates are those that the script's own `compute_loss` returns: `advantage` and, if the script has them, `quantiles`,
the luck `level` and the quantile `levels`. Returns, values, quantiles and advantages are in the task's own units.
"""

import csv
import math
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from folders import Damaged, read_rows, writable
from matplotlib.figure import Figure
from PIL import Image
from programs import basics, load_agent, one_line, reward_unit, script, script_of
from scipy import special

EPISODES, STEPS = 1024, 50_000  # without --episodes, playing stops at whichever of these comes first
FRAMES = 125  # a longer episode is thinned out in the animation
Table = dict[str, np.ndarray]  # columns of one length


@dataclass
class Luck:
    """Play fresh episodes from a checkpoint, and show what the agent counts as luck."""

    run_dir: tyro.conf.Positional[Path]  # a run folder
    against: str | None = None  # a number or flag in the task's info to compare the luck level with; None is its noise
    save: Path | None = None  # write a CSV file with one row for each step played
    script: Path | None = None  # the script to measure; None looks for the run's in the clone and the current folder
    episodes: int | None = None  # how many to play, in whole batches; None is 1,024, or as many as fill 50,000 steps
    out: Path | None = None  # the folder for the pictures; None is the run folder
    seed: int = 2**32 - 1  # seeds the episodes


def play(module: ModuleType, agent: Any, tasks: Any, args: Any) -> Table:
    """Play one batch. The table has a row for each step, episode after episode."""
    qca = script("qca")
    tasks.recording = True
    episodes = module.rollout(agent, tasks)
    observations, actions, rewards, mask = basics(episodes)
    _, log_probs, values, *_ = agent(observations, rewards)
    estimates = module.compute_loss(agent, episodes, args)[2]
    at_reset, *infos = tasks.infos
    info = {key: torch.stack([entry[key] for entry in infos]) for key in at_reset}
    paid = torch.stack(tasks.paid).double()
    steps = {
        "step": torch.arange(len(mask)).unsqueeze(1).expand_as(mask),
        "action": actions,
        "reward": paid,
        "return": qca.discounted_returns(paid, args.gamma),
        "value": tasks.in_own_units(values),
        "advantage": reward_unit(tasks) * estimates["advantage"],
        "noise": qca.discounted_returns(info["noise"], args.gamma),  # the part of the return that is known to be noise
        "score": tasks.score.expand_as(mask),
    }
    steps |= {f"info.{key}": column for key, column in sorted(info.items())}
    steps |= {f"reset_info.{key}": at_reset[key].expand_as(mask) for key in sorted(info.keys() - {"score", "noise"})}
    if (quantiles := estimates.get("quantiles")) is not None:
        steps["quantiles"] = tasks.in_own_units(quantiles)
        steps["levels"] = estimates.get("levels", qca.quantile_levels(quantiles).expand_as(quantiles))
        steps["probs"] = log_probs.exp()
        steps["luck_level"] = estimates.get("level")
        if "level" not in estimates:  # drl.py never computes τ̂, so this applies Eq. 6 to its critic
            steps["luck_level"] = qca.luck_level(quantiles, qca.discounted_returns(rewards, args.gamma))
    return {name: column.transpose(0, 1)[mask.T].numpy() for name, column in steps.items()}


def play_enough(module: ModuleType, agent: Any, tasks: Any, args: Any, wanted: int | None) -> Table:
    """Several batches as one table. A key of `info` is NaN where the task did not give it."""
    batches: list[Table] = []
    episodes = steps = 0
    while episodes < (wanted or EPISODES) and (wanted or episodes < 2 or steps < STEPS):
        batches.append(play(module, agent, tasks, args))
        episodes += tasks.num_envs
        steps += len(batches[-1]["step"])
    table = {
        name: np.concatenate([batch.get(name, np.full(len(batch["step"]), np.nan)) for batch in batches])
        for name in {name: None for batch in batches for name in batch}
    }
    table = {name: x for name, x in table.items() if "info." not in name or not np.isnan(x).all()}
    return {"episode": np.cumsum(table["step"] == 0) - 1} | table


def save(steps: Table, path: Path) -> None:
    names = ["episode", "step", "action", "reward", "return", "value", "luck_level", "advantage"]
    names = [name for name in names if name in steps] + sorted(name for name in steps if "info." in name)
    columns = [["" if math.isnan(x) else x for x in steps[name].tolist()] for name in names]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([names, *zip(*columns, strict=True)])


def episode_means(steps: Table, key: str) -> np.ndarray:
    """Each episode's mean of info[key], over its reset and steps that gave one. It is NaN if none did."""
    keys = sorted({name.partition(".")[2] for name in steps if "info." in name})
    if key not in keys:
        sys.exit(f"error: the task's info has no number or flag {key!r}; it has {', '.join(keys)}")
    missing = np.full(len(steps["step"]), np.nan)
    at_reset = np.where(steps["step"] == 0, steps.get(f"reset_info.{key}", missing), np.nan)
    values = np.stack([at_reset, steps.get(f"info.{key}", missing)])
    given = np.isfinite(values)
    sums, counts = (np.bincount(steps["episode"], x.sum(0)) for x in (np.where(given, values, 0), given))
    # Rounding removes the error of the sum, so that a value that is constant in an episode stays one value.
    return (sums / np.where(counts > 0, counts, np.nan)).astype(np.float32).astype(float)


def explained(level: np.ndarray, truth: np.ndarray, name: str) -> list[str]:
    """Sentences that say how much of `truth` the luck level explains. Both have an entry for each episode."""
    given = np.isfinite(truth)
    level, truth = level[given], truth[given]
    values = np.unique(truth)
    if len(values) < 2:
        return [f"{name} does not vary between the {len(truth)} episodes that have it"]
    correlation = np.corrcoef(level, truth)[0, 1] if np.ptp(level) else 0
    lines = [
        f"the luck level explains {correlation**2:.0%} of the variance of {name} "
        f"(correlation {correlation:+.2f}, {len(truth)} episodes)"
    ]
    for value in values if len(values) <= 6 else ():
        levels = level[truth == value]
        lines.append(f"its mean is {levels.mean():.2f} where {name} is {value:g} ({len(levels)} episodes)")
    return lines


def shares_kept(first: Table) -> tuple[np.ndarray, np.ndarray]:
    """Regress the advantage on the two parts of Z − V: the noise, and the rest, which is the signal.

    Return the slope on the noise, the slope on the signal, and the second minus the first, with their standard errors.
    """
    signal = first["return"] - first["noise"] - first["value"]
    parts = np.stack([first["noise"], signal, np.ones_like(signal)], 1)
    weights = np.linalg.pinv(parts)
    residuals = first["advantage"] - parts @ (weights @ first["advantage"])
    contrasts = np.array([[1, 0, 0], [0, 1, 0], [-1, 1, 0]]) @ weights
    errors = np.linalg.norm(contrasts * residuals, axis=1)  # White's errors, which allow for unequal variances
    return contrasts @ first["advantage"], errors


def verdict(first: Table) -> str:
    if not first["noise"].any():
        return "no verdict: the task reports no reward noise"
    if np.ptp(first["score"]) == 0:
        return "no verdict: every episode had the same score, so there is no signal to keep"
    (noise, signal, lead), errors = shares_kept(first)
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


def gymnasium_copy(tasks: Any) -> gym.Env | None:
    """The first copy of a Gymnasium task, or None for any other task."""
    copies = getattr(getattr(tasks, "task", None), "copies", None)
    return getattr(copies, "envs", [None])[0]


def report_score(scores: np.ndarray, env: gym.Env | None, folder: Path) -> None:
    """Print the score, and warn if these episodes are not like the ones that the agent last trained on."""
    margin = special.stdtrit(len(scores) - 1, 0.975) * scores.std(ddof=1) / math.sqrt(len(scores))
    print(f"score {scores.mean():.3f} ± {margin:.3f} (95% interval, {len(scores)} episodes)")
    while isinstance(env, gym.Wrapper):
        if any(isinstance(value, gym.wrappers.utils.RunningMeanStd) for value in vars(env).values()):
            wrapper = env.class_name()
            print(f"warning: no checkpoint holds the statistics of {wrapper}, so this is not the trained score")
        env = env.env
    try:
        trained = [row["score"] for row in read_rows(folder)[-25:]]
    except Damaged as error:
        print(f"warning: {error.reason}")
        return
    if len(trained) == 25 and scores.mean() + 2 * margin < min(trained):
        print(f"warning: training ended at {np.mean(trained):.3f}; does the task or a wrapper keep state of its own?")


def draw(steps: Table, first: Table, truth: np.ndarray, name: str) -> Figure:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    fit, histogram, scatter = figure.subplots(1, 3)
    fit.plot(np.linspace(0, 1, len(first["return"])), np.sort(first["return"]), color="grey", label="observed returns")
    low, median, high = np.percentile(first["quantiles"], [25, 50, 75], axis=0)
    spread = [median - low, high - median]
    fit.errorbar(first["levels"].mean(0), median, spread, fmt="o", label="learned, median and IQR")
    fit.set(title="Quantiles on the first step", xlabel="quantile level", ylabel="return, in the task's units")
    fit.legend()

    # Different actions are taken in different states, so their histograms can differ even if τ̂ ignores the action.
    # The dotted line allows for that: it counts every step, weighted by the probability of the action at that step.
    levels = steps["luck_level"]
    actions, counts = np.unique(steps["action"], return_counts=True)
    for i, action in enumerate(sorted(actions[np.argsort(-counts)[:10]])):
        style = {"bins": np.linspace(0, 1, 12), "density": True, "histtype": "step", "color": f"C{i}"}
        chosen = levels[steps["action"] == action]
        weights = steps["probs"][:, action]
        gap = chosen.mean() - np.average(levels, weights=weights)
        histogram.hist(chosen, label=f"action {action}: mean {gap:+.3f} from dotted", **style)
        histogram.hist(levels, weights=weights, linestyle=":", **style)
    histogram.set(title="τ̂ by action (dotted: if it ignored the action)", xlabel="luck level τ̂", ylabel="density")
    histogram.legend(fontsize="x-small")

    scatter.plot(truth, first["luck_level"], ".", markersize=3, alpha=0.4)
    summary = explained(first["luck_level"], truth, name)[0].partition(" (correlation")[0]
    scatter.set_title(summary.replace("the luck level", "τ̂", 1), fontsize="medium", parse_math=False)
    scatter.set_xlabel(name, parse_math=False)
    scatter.set(ylabel="τ̂ on the first step", ylim=(0, 1))
    return figure


def animate(module: ModuleType, folder: Path, env: gym.Env | None, args: Any, path: Path) -> str:
    rendered = ["render_mode=rgb_array"] if env and "rgb_array" in env.metadata.get("render_modes", ()) else []
    _, agent, tasks = load_agent(folder, module, num_envs=1, env_kwargs=(*args.env_kwargs, *rendered))
    tasks.recording = True
    try:
        with closing(tasks):
            module.rollout(agent, tasks)
    except module.envs.TaskError as error:  # such as a drawing library that is not installed
        return f"no animation: {error}"
    if not tasks.pictures:
        return "no animation: the task does not render to rgb_array"
    kept = tasks.pictures[:: math.ceil(len(tasks.pictures) / FRAMES)]
    kept = [np.uint8(x * 255 if x.dtype.kind == "f" and x.max() <= 1 else x) for x in kept]  # some draw from 0 to 1
    frames = [Image.fromarray(x).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE) for x in kept]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=120, loop=0, optimize=False)
    return f"animation: {path}"


@torch.no_grad()
def main(options: Luck) -> None:
    if options.episodes is not None and not 2 <= options.episodes <= 100_000:
        sys.exit("error: --episodes must be between 2 and 100,000")
    if not 0 <= options.seed < 2**32:
        sys.exit(f"error: --seed must be between 0 and {2**32 - 1}")
    folder = options.run_dir.expanduser()
    module = script_of(folder, options.script)
    film, picture = (writable((options.out or folder) / name) for name in ("episode.gif", "luck.png"))
    table = options.save and writable(options.save)
    if table and (table.suffix.lower() != ".csv" or table.resolve() == (folder / "metrics.csv").resolve()):
        sys.exit("error: --save must name a .csv file, and not the run's metrics.csv")
    args, agent, tasks = load_agent(folder, module)
    env = gymnasium_copy(tasks)
    torch.manual_seed(options.seed)
    with one_line(module), closing(tasks):
        steps = play_enough(module, agent, tasks, args, options.episodes)
    first = {name: column[steps["step"] == 0] for name, column in steps.items()}
    if table:
        save(steps, table)
        print(f"steps: {table}")
    if options.against and "luck_level" not in steps:
        sys.exit(f"error: --against needs a luck level, and {module.SCRIPT}.py has none")
    by_key = options.against not in (None, "noise")
    truth = episode_means(steps, str(options.against)) if by_key else first["noise"]
    name = str(options.against) if by_key else "the reward noise"
    print(animate(module, folder, env, args, film))
    if "luck_level" in steps:
        draw(steps, first, truth, name).savefig(picture, dpi=100)
        print(f"luck: {picture}")
    else:
        print(f"no luck picture: {module.SCRIPT}.py returns no quantiles")
    report_score(first["score"], env, folder)
    if "luck_level" in steps and (options.against or truth.any()):
        print(*explained(first["luck_level"], truth, name), sep="\n")
    print(verdict(first))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    main(tyro.cli(Luck))
