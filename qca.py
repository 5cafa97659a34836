"""QCA, from "Quantile Credit Assignment" (Sections 3 and 4, Eq. 4).

    ∇V = E Σ_t γ^t ∇log π(A_t | X_t) (Z_t − Q(X_t, π, τ̂_t)),  τ̂_t solves Q(X_t, A_t, τ̂_t) = Z_t

Shapes: T steps, B episodes, A actions, m quantiles, H hidden units.
"""

import csv
import json
import math
import os
import re
import shlex
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock  # installed with torch
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from envs import TASKS, Batch, TaskError, make


@dataclass
class Args:
    """--env combinatorial has its own defaults for γ, γ^t and exploration: see `Combinatorial.flags` in envs.py."""

    env: str = "rktd"  # hvktd, rktd, combinatorial, or a Gymnasium id such as CartPole-v1 or my_module:MyTask-v0
    env_kwargs: tuple[str, ...] = ()  # keyword arguments for the task, each as name=value
    noise_scale: float = 1.0  # multiplies the reward noise of the paper's tasks; 0 leaves each reward's mean
    reward_noise: float = 0.0  # standard deviation of Gaussian noise added to a Gymnasium task's rewards
    reward_scale: float | None = None  # multiplies a Gymnasium task's rewards; None tames returns in the hundreds
    seed: int = 1  # seeds the weights, the actions and the task
    total_timesteps: float | None = None  # such as 1e8; None is the paper's budget for the task (Gymnasium tasks: 1e6)
    device: str = "auto"  # cpu, cuda or cuda:N; auto is CUDA when there is one
    num_threads: int = 1  # CPU threads for torch
    cuda_graph: bool = True  # on CUDA, capture the iteration once and replay it; turn off to debug
    run_dir: str | None = None  # None is runs/{env}__{script}__{seed}__{time}
    resume: bool = False  # go on from the checkpoint in --run-dir, with its settings

    num_envs: int | None = None  # episodes in a batch; None is 256 on the paper's tasks and 16 on Gymnasium tasks
    hidden_size: int = 128  # 128 is the paper's network; every width scales with it
    layer_norm: bool = False  # normalise the encoder's output; not in the paper
    optimizer: Literal["adam", "rmsprop"] = "rmsprop"  # the paper's is rmsprop
    learning_rate: float = 5e-4  # the same for every network
    gamma: float = 0.9999  # discount factor
    discount_gradient: bool = True  # weight step t by γ^t, as Eq. 1 does; without it a small γ still trains late steps
    pg_coef: float = 1.0  # policy cost
    ent_coef: float = 0.01  # entropy cost
    explore_coef: float = 0.0  # further entropy cost at the start of a run; not in the paper
    explore_steps: float = 1e7  # it falls in a straight line to 0 at this step
    vf_coef: float = 0.1  # forward baseline cost
    num_quantiles: int = 5  # m
    kappa: float = 1.0  # Huber loss parameter; 0 is the plain quantile loss of Eq. 5
    quantile_coef: float = 0.1  # quantile regression cost
    action_scale: float = 1.0  # below 1, draws the critic's outputs towards their mean over actions; not in the paper


def discounted_returns(rewards: Tensor, gamma: float) -> Tensor:
    """Z_t = Σ_{s≥t} γ^(s−t) R_s, [T, B] from [T, B]."""
    returns = [rewards[-1]]
    for t in reversed(range(len(rewards) - 1)):
        returns.append(rewards[t].add(returns[-1], alpha=gamma))
    return torch.stack(returns[::-1])


def quantile_levels(like: Tensor) -> Tensor:
    """τ_i = (2i − 1) / 2m, [m], for a tensor [..., m]."""
    m = like.shape[-1]
    return (torch.arange(m, dtype=like.dtype, device=like.device) + 0.5) / m


def quantile_loss(quantiles: Tensor, returns: Tensor, kappa: float) -> Tensor:
    """Eq. 5 summed over the m quantiles, [...] from [..., m] and [...]; errors below κ are smoothed (Appendix C)."""
    levels = quantile_levels(quantiles)
    target = returns.unsqueeze(-1).expand_as(quantiles)
    weights = torch.where(target > quantiles, levels, 1 - levels)
    return (weights * F.smooth_l1_loss(quantiles, target, reduction="none", beta=kappa)).sum(-1)


def share_below(knots: Tensor, x: Tensor) -> Tensor:
    """How much of each gap between rising knots lies below x, in [0, 1]: [..., m − 1] from [..., m] and [...]."""
    share = (x.unsqueeze(-1) - knots[..., :-1]) / knots.diff(dim=-1)
    # 0/0 is x on a run of tied knots, an atom. One uniform draw for the whole run keeps the luck level uniform.
    return torch.where(share.isnan(), torch.rand_like(x).unsqueeze(-1), share.clamp(0, 1))


def luck_level(quantiles: Tensor, returns: Tensor) -> Tensor:
    """τ̂ in [τ_1, τ_m], Eq. 6: where the return falls among the quantiles [..., m] of the action taken."""
    return (0.5 + share_below(quantiles, returns).sum(-1)) / quantiles.shape[-1]  # whole gaps below, plus α


def level_weights(level: Tensor, like: Tensor) -> Tensor:
    """1 − α and α on the two levels beside τ̂ and 0 on the others, [..., m]."""
    return (1 - like.shape[-1] * (level.unsqueeze(-1) - quantile_levels(like)).abs()).clamp(min=0)


def luck_baseline(quantiles: Tensor, probs: Tensor, level: Tensor) -> Tensor:
    """Q(x, π, τ̂), Eq. 3: what the policy's average action would have earned with the same luck."""
    averaged = (probs.unsqueeze(-1) * quantiles).sum(-2)  # [..., m] from [..., A, m]; linear, so average first
    return (level_weights(level, averaged) * averaged).sum(-1)


def shrink(outputs: Tensor, scale: float) -> Tensor:
    """Outputs [..., A, m] drawn towards their mean over actions, so that what the actions share is learned first.

    The policy follows any difference that the critic sees between actions, and an early one is mostly error.
    """
    return outputs.mean(-2, keepdim=True).lerp(outputs, scale)


def mlp(*sizes: int, gain: float | None = None) -> nn.Sequential:
    """Linear layers with a ReLU after each; given a `gain`, the last is a plain output initialised at that scale."""
    layers: list[nn.Module] = []
    for i, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        linear, last = nn.Linear(inputs, outputs), gain if i == len(sizes) else None
        nn.init.orthogonal_(linear.weight, math.sqrt(2) if last is None else last)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU()] if last is None else [linear]
    return nn.Sequential(*layers)


class Patches(nn.Module):
    """Every 3×3 patch of [B, h, w, C]. With a linear layer after it, a convolution that is quick on tiny images."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:3] == (3, 3):  # its own only patch; unfold's backward pass is slow
            return x.flatten(1)[:, None, None]
        return x.unfold(1, 3, 1).unfold(2, 3, 1).flatten(3)


class Agent(nn.Module):
    """The networks of Appendix D.1.2."""

    def __init__(self, obs_shape: tuple[int, ...], num_actions: int, args: Args) -> None:
        super().__init__()
        H, A = args.hidden_size, num_actions
        cnn, features = [], obs_shape[0]
        if len(obs_shape) == 3:
            height, width, channels = obs_shape
            cnn = [Patches(), mlp(9 * channels, H // 8), Patches(), mlp(9 * (H // 8), H // 4), nn.Flatten()]
            features = (height - 4) * (width - 4) * (H // 4)
        self.encoder = nn.Sequential(*cnn, mlp(features, H), nn.LayerNorm(H) if args.layer_norm else nn.Identity())
        self.lstm = nn.LSTMCell(H + 1, H)
        self.torso = mlp(H, 2 * H, 2 * H)
        self.policy = mlp(2 * H, A, gain=0.01)
        self.value = mlp(2 * H, 1, gain=1)
        self.step = nn.Buffer(torch.zeros(()), persistent=False)  # steps trained on; a tensor, so a CUDA graph sees it
        self.critic = nn.Sequential(mlp(H, H, H, H, A * args.num_quantiles, gain=0), nn.Unflatten(-1, (A, -1)))
        self.action_scale = args.action_scale

    def quantiles(self, states: Tensor, values: Tensor) -> Tensor:
        """Q(x, a, τ_i) = V(x) + A(x, a, τ_i), [..., A, m], rising in i (Appendix C)."""
        raw = shrink(self.critic(states), self.action_scale)
        # Only the gaps are positive. The first output places the quantiles' centre, and is free to go negative.
        heights = F.pad(F.softplus(raw[..., 1:].contiguous()).cumsum(-1), (1, 0))
        return values[..., None, None] + raw[..., :1] + heights - heights.mean(-1, keepdim=True)


class Episodes(NamedTuple):
    observations: Tensor  # [T + 1, B, ...]
    states: Tensor  # [T, B, H], X_t: the forward LSTM's output
    log_probs: Tensor  # [T, B, A], log π(· | X_t)
    values: Tensor  # [T, B], V(X_t)
    actions: Tensor  # [T, B]
    rewards: Tensor  # [T, B], 0 after an episode's end
    mask: Tensor  # [T, B], False after an episode's end


def rollout(agent: Agent, envs: Batch) -> Episodes:
    """One whole episode in each copy. Autograd stays on, so learning uses the very forward pass that acted."""
    obs, _ = envs.reset()
    reward = torch.zeros(envs.num_envs, device=envs.device)
    over, memory, views, steps = reward.bool(), None, [obs], []
    while not envs.finished:
        memory = agent.lstm(torch.cat([agent.encoder(obs), reward.unsqueeze(1)], 1), memory)
        features = agent.torso(memory[0])
        logits = agent.policy(features)
        action = (logits - torch.rand_like(logits).log().neg().log()).argmax(1)  # Gumbel-max: a sample from π
        obs, reward, terminated, _, _ = envs.step(action)
        steps.append((memory[0], logits, agent.value(features), action, reward, over))
        views.append(obs)
        over = terminated
    states, logits, values, actions, rewards, padding = map(torch.stack, zip(*steps, strict=True))
    log_probs, values = logits.log_softmax(-1), values.squeeze(-1)
    return Episodes(torch.stack(views), states, log_probs, values, actions, rewards, ~padding)


def compute_loss(agent: Agent, episodes: Episodes, args: Args) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The loss to minimise, the advantage [T, B] in its policy term, and figures for the logs."""
    _, states, log_probs, values, actions, rewards, mask = episodes
    probs, taken = log_probs.exp(), F.one_hot(actions, log_probs.shape[-1]).to(log_probs.dtype)  # [T, B, A]
    returns = discounted_returns(rewards, args.gamma)
    losses: dict[str, tuple[float | Tensor, Tensor]] = {}  # name: (cost, [T, B])
    losses["value_loss"] = args.vf_coef, (returns - values).square()

    # V is fitted by squared error alone; the quantile loss fits the rest, Z − V.
    quantiles = agent.quantiles(states, values.detach())  # [T, B, A, m]
    own = (taken.unsqueeze(-1) * quantiles).sum(-2)  # [T, B, m], of the action taken
    losses["quantile_loss"] = args.quantile_coef, quantile_loss(own, returns, args.kappa)
    level = luck_level(own.detach(), returns)  # τ̂ is read off the critic and must not move it
    baseline = luck_baseline(quantiles, probs, level)

    advantage = (returns - baseline).detach()  # a weight on ∇log π: the policy's loss must not move the baseline
    t = torch.arange(len(rewards), device=rewards.device).unsqueeze(1)
    discount = args.gamma**t if args.discount_gradient else 1
    losses["policy_loss"] = args.pg_coef, -discount * advantage * (taken * log_probs).sum(-1)
    exploring = args.explore_coef * (1 - agent.step / args.explore_steps).clamp(min=0)
    losses["entropy"] = -(args.ent_coef + exploring), -(probs * log_probs).sum(-1)

    def mean(x: Tensor) -> Tensor:
        return (x * mask).sum() / mask.sum()

    means = {name: mean(term) for name, (_, term) in losses.items()}
    loss = torch.stack([cost * means[name] for name, (cost, _) in losses.items()]).sum()
    ours, plain = (mean((x - mean(x)).square()) + 1e-12 for x in (advantage, returns - values))
    return loss, advantage, {"variance_ratio": ours / plain} | means


# The algorithm ends here. The rest is the same in every script: the run folder, the CUDA graph and the loop.

SCRIPT, FORMAT = Path(__file__).stem, 3
ROWS, CHECKPOINT_SECONDS = 250, 10
LIMITS = {"seed": (0, 2**32 - 1), "gamma": (0, 1), "total_timesteps": (1, 1e15), "reward_scale": (1e-9, 1e9)}
LIMITS |= {"num_envs": (1, 2**18), "num_threads": (1, 1024), "num_quantiles": (1, 1024), "hidden_size": (8, 4096)}
LIMITS |= {"explore_steps": (1, 1e15)}


def settle(args: Args) -> tuple[Args, dict[str, Any]]:
    """The checked settings of this run, and its checkpoint if it is resumed. Writes nothing."""
    saved: dict[str, Any] = {}
    if args.resume:
        path = Path(args.run_dir or sys.exit("error: --resume needs --run-dir")) / "checkpoint.pt"
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not verify checksums
                    raise ValueError("bad checksum")
            saved = torch.load(path, "cpu", weights_only=True)
            kind, stored = (saved["script"], saved["format"]), saved["args"]
        except Exception as error:
            sys.exit(f"error: {path} is missing or damaged ({type(error).__name__})")
        if kind[0] != SCRIPT or kind[1] > FORMAT:
            sys.exit(f"error: {path} is from {kind[0]}.py (format {kind[1]}), not {SCRIPT}.py (format {FORMAT})")
        stored = asdict(Args()) | stored  # a setting that an earlier format lacks was at its default
        given = {name: value for name, value in asdict(args).items() if value != getattr(Args, name)}
        for name in given.keys() - {"total_timesteps", "device", "num_threads", "cuda_graph", "run_dir", "resume"}:
            if given[name] != stored[name]:
                sys.exit(f"error: --resume cannot change --{name.replace('_', '-')}, which was {stored[name]}")
        args = Args(**stored | given)
        if (args.total_timesteps or 0) < stored["total_timesteps"]:
            sys.exit(f"error: --resume cannot lower --total-timesteps, which was {stored['total_timesteps']:g}")
    for name, value in asdict(args).items():
        low, high = LIMITS.get(name, (0, 1e9))
        if isinstance(value, int | float) and not low <= value <= high:
            sys.exit(f"error: --{name.replace('_', '-')} must be between {low} and {high:.10g}, not {value}")
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
    if args.device not in ("auto", *devices):
        sys.exit(f"error: no device {args.device!r} here; there is {', '.join(devices)}")
    name = re.sub(r"[^\w-]", "_", args.env)[:80] + f"__{SCRIPT}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    device = devices[0] if args.device == "auto" else args.device
    return replace(args, device=device, run_dir=args.run_dir or f"runs/{name}"), saved


def claim(folder: Path, resume: bool) -> filelock.AcquireReturnProxy:
    """Lock the run folder; the lock ends with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not resume and set(os.listdir(folder)) - {".lock", "checkpoint.tmp"}:
            sys.exit(f"error: {folder} is in use (not empty): add --resume, or choose another --run-dir")
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        sys.exit(f"error: {folder} is in use by a running process")
    except OSError as error:
        sys.exit(f"error: cannot use {folder} as a run folder: {error}")


def repeat(iteration: Callable[[], dict[str, Tensor]], capture: bool) -> Iterator[dict[str, Tensor]]:
    """The results of `iteration`, for ever; with `capture`, from the fourth on by replaying one CUDA graph."""
    while not capture:
        yield iteration()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    for _ in range(3):  # ordinary training steps, which also set up the optimiser's state and the CUDA libraries
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            stats = iteration()
        stream.synchronize()
        yield stats
    with torch.cuda.graph(graph, stream=stream):  # records without running
        stats = iteration()
    while True:
        graph.replay()
        yield stats


def make_iteration(agent: Agent, envs: Batch, args: Args) -> tuple[Callable[[], dict[str, Tensor]], Any]:
    """One step of training, as a function that reads nothing back to the host, and its optimiser."""
    weights, rate, cuda = list(agent.parameters()), args.learning_rate, envs.device.type == "cuda"
    optimizer: torch.optim.Optimizer
    if args.optimizer == "adam":
        optimizer = torch.optim.Adam(weights, rate, fused=True, capturable=cuda)
    else:
        optimizer = torch.optim.RMSprop(weights, rate, alpha=0.99, eps=1e-8, capturable=cuda)

    def iteration() -> dict[str, Tensor]:
        episodes = rollout(agent, envs)
        loss, _, stats = compute_loss(agent, episodes, args)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        optimizer.step()
        played = {"episodic_return": episodes.rewards.sum(0).mean() / envs.reward_scale, "score": envs.score.mean()}
        stats = played | stats | {"loss": loss, "grad_norm": norm, "steps": episodes.mask.sum()}
        return {name: value.detach() for name, value in stats.items()}

    return iteration, optimizer


def train(args: Args) -> Path:
    """Train, or go on training, and return the run folder."""
    args, saved = settle(args)
    device, folder = torch.device(args.device), Path(str(args.run_dir))
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)  # the gradients of a confident policy underflow, and CPUs are slow on denormals
    torch.manual_seed(args.seed)
    generator = torch.default_generator  # the run's one random stream: actions and tasks both draw from it
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.cuda.init()
        generator = torch.cuda.default_generators[device.index or 0]
    try:
        rewards = args.noise_scale, args.reward_noise, args.reward_scale
        envs = make(args.env, args.num_envs, device, *rewards, args.env_kwargs)
    except TaskError as error:
        sys.exit(f"error: {error}")
    total = math.ceil(args.total_timesteps or envs.budget)
    args = replace(args, total_timesteps=total, num_envs=envs.num_envs, reward_scale=envs.reward_scale)
    agent = Agent(envs.obs_shape, envs.num_actions, args).to(device)
    iteration, optimizer = make_iteration(agent, envs, args)
    step, rows, sums, streams = saved.get("step", 0), saved.get("rows", []), saved.get("sums", {}), saved.get("rng", {})
    if saved:
        agent.load_state_dict(saved["agent"], strict=saved["format"] > 1)  # format 1 has no error_model
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
        generator.set_state(streams.get(device.type, generator.get_state()))
    about = {"format": FORMAT, "script": SCRIPT, "args": asdict(args)}

    def save() -> float:
        state = {"agent": agent.state_dict(), "optimizer": optimizer.state_dict()["state"], "step": step}
        state |= {"rows": rows, "sums": sums, "rng": streams | {device.type: generator.get_state()}}
        with open(folder / "checkpoint.tmp", "wb") as file:
            torch.save(about | state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(folder / "checkpoint.tmp", folder / "checkpoint.pt")
        return time.monotonic()

    with claim(folder, args.resume):
        last_save = save()
        versions = {name: version(name) for name in ("torch", "numpy", "gymnasium", "tyro")}
        (folder / "args.json").write_text(json.dumps(about | {"versions": versions}, indent=2) + "\n")
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()  # both logs are written afresh from the checkpoint's rows, so nothing is doubled
        with (
            open(folder / "metrics.csv", "w", buffering=1, newline="") as table,
            SummaryWriter(str(folder.resolve()), flush_secs=10) as board,
            tqdm(total=total, initial=min(step, total), unit="step", unit_scale=True, smoothing=0.05) as bar,
        ):

            def log(row: dict[str, float]) -> None:
                csv.writer(table).writerows([row.values()] if table.tell() else [row.keys(), row.values()])
                for name in row.keys() - {"global_step"}:
                    group = "losses" if name.endswith(("loss", "entropy")) else "charts"
                    board.add_scalar(f"{group}/{name}", row[name], row["global_step"])

            for row in rows:
                log(row)
            results = repeat(iteration, args.cuda_graph and device.type == "cuda" and envs.on_device)
            try:
                while step < total:
                    start = time.monotonic()
                    agent.step.fill_(step)
                    stats = {name: value.item() for name, value in next(results).items()}
                    if not math.isfinite(stats["loss"] + stats["grad_norm"]):
                        sys.exit(f"error: the loss is not finite at step {step}; {folder} has the last good checkpoint")
                    before, step = step, step + stats["steps"]
                    for name, value in (stats | {"batches": 1, "seconds": time.monotonic() - start}).items():
                        sums[name] = sums.get(name, 0) + value
                    bar.set_postfix(score=f"{sums['score'] / sums['batches']:.3f}", refresh=False)
                    bar.update(min(step, total) - before)
                    if step * ROWS // total > before * ROWS // total:
                        batches, speed = sums.pop("batches"), round(sums.pop("steps") / sums.pop("seconds"))
                        rows.append({"global_step": step, **{k: v / batches for k, v in sums.items()}, "SPS": speed})
                        sums.clear()
                    if step >= total or time.monotonic() - last_save > CHECKPOINT_SECONDS:
                        last_save = save()  # before the row, so that a finished table means a finished checkpoint
                    if not sums:
                        log(rows[-1])
            except TaskError as error:
                sys.exit(f"error: {error}; {folder} has the last good checkpoint")
            except KeyboardInterrupt:
                bar.write(f"stopped: to go on, run with --resume --run-dir {shlex.quote(str(folder))}", sys.stderr)
                sys.exit(130)
    envs.close()
    print(f"score {rows[-1]['score']:.3f}, return {rows[-1]['episodic_return']:.3f} after {step:,} steps: {folder}")
    return folder


if __name__ == "__main__":
    asked = tyro.cli(Args)
    task_flags = () if asked.resume else TASKS.get(asked.env, Batch).flags
    train(tyro.cli(Args, args=[*task_flags, *sys.argv[1:]]))  # a later flag wins
