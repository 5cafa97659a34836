"""Hindsight QCA, from "Quantile Credit Assignment" (Section 5, Eq. 7).

    gradient = E Σ_t ∇log π(A_t | X_t) (Z_t − Q(X_t, π, τ̂_t)),  τ̂_t read from P(τ | X_t, A_t, φ_t)

Q(x, a, τ) is the return's quantile at level τ, and the luck level τ̂ says how lucky an episode was.
φ_t summarises the rest of the episode, and P is the τ-network's distribution over the quantile levels.
X_t is the agent's state at step t, A_t is its action, and Z_t is the return from that step on.
In shapes, the letters stand for T steps, B episodes, A actions, m quantiles and H hidden units.
"""

import csv
import io
import json
import math
import os
import re
import shutil
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from datetime import datetime
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args, get_origin

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # so that torch's idle threads do not spin and stall other runs
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large tensors, which are quicker to map

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs


@dataclass
class Args:
    """The defaults are the paper's, except as in docs/paper.md. For a default of None, the help gives the value."""

    env: str = "rktd"  # hvktd, rktd, combinatorial, a Gymnasium id, or my_module:MyTask-v0
    env_kwargs: envs.Kwargs = ()  # the task's arguments, each as name=value
    noise_scale: float = 1.0  # multiplies the reward noise of the paper's tasks; 0 removes it
    reward_noise: float = 0.0  # standard deviation of Gaussian noise added to your task's rewards
    reward_scale: float | None = None  # multiplies your task's rewards; None normalises them
    seed: int = 1  # seeds the weights, the actions and the task
    total_timesteps: float | None = None  # steps to train for: the paper's budget, or 1e6 on your task
    device: str = "auto"  # cpu, cuda or cuda:N; auto is CUDA when there is one
    num_threads: int = 1  # CPU threads for torch
    num_workers: int = 1  # processes that step the copies of a slow Gymnasium task
    bf16: bool = False  # use bfloat16; it takes effect only on a CPU with AVX-512 BF16, and with a large enough batch
    cuda_graph: bool = True  # on CUDA, capture the update once and replay it; turn off to debug
    exp_name: str = Path(__file__).stem  # names the run in its folder and in plots
    run_dir: str | None = None  # the run's folder; None is runs/{env}__{exp_name}__{seed}__{time}
    resume: bool = False  # go on from the checkpoint in --run-dir, with its settings

    num_envs: int | None = None  # episodes in a batch: 256, or 16 on your task
    hidden_size: int = 128  # the LSTM's width; every other width scales with it
    layer_norm: bool = False  # normalise the encoder's output; not in the paper
    optimizer: Literal["adam", "rmsprop"] = "rmsprop"  # the paper uses rmsprop
    learning_rate: float = 5e-4  # the same for every network
    max_grad_norm: float | None = None  # clip the gradient to this norm: never, or 1 if rewards are normalised
    gamma: float | None = None  # discount factor: 0.9999, but 0.9 on combinatorial
    gae_lambda: float = 1.0  # below 1, returns bootstrap from the value, as in GAE; not in the paper
    discount_gradient: bool = False  # weight step t by gamma^t, as Eq. 1 does and Eq. 7 does not
    pg_coef: float = 1.0  # weight of the policy loss
    ent_coef: float | None = None  # weight of the entropy bonus: 0.01, or 0 on your task
    explore_coef: float | None = None  # added to ent_coef at first: 0.45 on combinatorial, 0.02 on your task, else 0
    explore_steps: float | None = None  # when explore_coef reaches 0: 2e7 on combinatorial, 9e5 on your task, else 1e7
    vf_coef: float = 0.1  # weight of the value loss
    num_quantiles: int = 10  # m, the number of quantiles for each action
    kappa: float = 1.0  # Huber threshold of the quantile loss; 0 gives the plain loss of Eq. 5
    quantile_coef: float = 0.1  # weight of the quantile loss
    action_scale: float = 1.0  # below 1, shrinks the critic's differences between actions; not in the paper
    hindsight_coef: float = 0.01  # weight of the tau-network's loss
    hindsight_level: Literal["mean", "argmax"] = "mean"  # the luck level is the tau-network's mean, or its mode

    def __post_init__(self) -> None:
        settle(self)


def discounted_returns(rewards: Tensor, gamma: float) -> Tensor:
    """The return from each step on, Z_t = Σ_{s≥t} γ^(s−t) R_s. Rewards and returns are [T, B]."""
    returns = [rewards[-1]]
    for t in reversed(range(len(rewards) - 1)):
        returns.append(rewards[t].add(returns[-1], alpha=gamma))
    return torch.stack(returns[::-1])


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean over the steps that were played."""
    return (x * mask).sum() / mask.sum()


def masked_variance(x: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((x - masked_mean(x, mask)).square(), mask) + 1e-12  # so that the ratio of two zeros is 1


def quantile_levels(like: Tensor) -> Tensor:
    """The m quantile levels τ_i = (2i − 1) / 2m, where m is the size of the last axis of `like`."""
    m = like.shape[-1]
    return (torch.arange(m, dtype=like.dtype, device=like.device) + 0.5) / m


def quantile_loss(quantiles: Tensor, returns: Tensor, kappa: float) -> Tensor:
    """Quantile regression (Eq. 5), summed over the quantiles [..., m]. Errors below κ are smoothed (Appendix C)."""
    levels = quantile_levels(quantiles)
    target = returns.unsqueeze(-1).expand_as(quantiles)
    weights = torch.where(target > quantiles, levels, 1 - levels)
    return (weights * F.smooth_l1_loss(quantiles, target, reduction="none", beta=kappa)).sum(-1)


def share_below(knots: Tensor, x: Tensor) -> Tensor:
    """For each gap between neighbouring `knots` [..., m], which must rise, the share of it that lies below x."""
    share = (x.unsqueeze(-1) - knots[..., :-1]) / knots.diff(dim=-1)
    # If x equals several tied knots, their gaps give 0/0. One random share for all of them puts x anywhere in the tie.
    return torch.where(share.isnan(), torch.rand_like(x).unsqueeze(-1), share.clamp(0, 1))


def luck_level(quantiles: Tensor, returns: Tensor) -> Tensor:
    """The luck level τ̂ (Eq. 6): where the return falls among the taken action's quantiles [..., m]."""
    # τ̂ starts at τ_1 = 0.5 / m, and each whole gap that lies below the return adds 1 / m.
    return (0.5 + share_below(quantiles, returns).sum(-1)) / quantiles.shape[-1]


def level_weights(level: Tensor, like: Tensor) -> Tensor:
    """The weights [..., m] that interpolate linearly between the two quantile levels on either side of τ̂."""
    return (1 - like.shape[-1] * (level.unsqueeze(-1) - quantile_levels(like)).abs()).clamp(min=0)


def luck_baseline(quantiles: Tensor, probs: Tensor, level: Tensor) -> Tensor:
    """The luck baseline Q(x, π, τ̂) (Eq. 3): what the policy would have earned on average with the same luck."""
    averaged = (probs.unsqueeze(-1) * quantiles).sum(-2)  # [..., m] from [..., A, m]
    return (level_weights(level, averaged) * averaged).sum(-1)


def hindsight_level(logits: Tensor, how: str) -> Tensor:
    """τ̂ as the mean or the mode of the τ-network's distribution P(τ_i | x, a, φ), given as logits (Section 5.2)."""
    levels = quantile_levels(logits)
    return (logits.softmax(-1) * levels).sum(-1) if how == "mean" else levels[logits.argmax(-1)]


def shrink(outputs: Tensor, scale: float) -> Tensor:
    """Scale each action's difference from the mean over actions, [..., A, m]. A scale of 1 changes nothing."""
    return outputs.mean(-2, keepdim=True).lerp(outputs, scale)


class Output(nn.Linear):
    """A network's last layer, kept in fp32: bf16 would round away a difference of 0.05 between returns near 25."""

    @torch.autocast("cpu", enabled=False)
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def mlp(*sizes: int, gain: float | None = None) -> nn.Sequential:
    """Linear layers with a ReLU after each. Given a `gain`, the last has no ReLU, and starts at that scale."""
    layers = nn.Sequential()
    for depth, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        is_output = gain is not None and depth == len(sizes)
        linear = Output(inputs, outputs) if is_output else nn.Linear(inputs, outputs)
        nn.init.orthogonal_(linear.weight, gain if is_output else math.sqrt(2))  # type: ignore[arg-type]
        nn.init.zeros_(linear.bias)
        layers.extend([linear] if is_output else [linear, nn.ReLU()])
    return layers


class Convolution(nn.Conv2d):
    """An unpadded 3×3 convolution and a ReLU, for inputs of shape [B, height, width, channels]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3)
        nn.init.orthogonal_(self.weight, math.sqrt(2))  # type: ignore[arg-type]
        nn.init.zeros_(self.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:3] == (3, 3):  # with only one patch it is a linear layer, and quicker as one
            return F.linear(x.flatten(1), self.weight.flatten(1), self.bias).relu()
        return super().forward(x.movedim(3, 1)).relu_().movedim(1, 3)


class Agent(nn.Module):
    """The networks of Appendix D.1.2."""

    def __init__(self, obs_shape: tuple[int, ...], num_actions: int, args: Args) -> None:
        super().__init__()
        H = args.hidden_size
        cnn = []
        features = obs_shape[0]
        if len(obs_shape) == 3:
            height, width, channels = obs_shape
            cnn = [Convolution(channels, H // 8), Convolution(H // 8, H // 4), nn.Flatten()]
            features = (height - 4) * (width - 4) * (H // 4)
        norm = nn.LayerNorm(H) if args.layer_norm else nn.Identity()
        self.encoder = nn.Sequential(*cnn, mlp(features, H), norm)
        self.lstm = nn.LSTM(H + 1, H)
        self.torso = mlp(H, 2 * H, 2 * H)
        self.policy = mlp(2 * H, num_actions, gain=0.01)
        self.value = mlp(2 * H, 1, gain=1)
        self.step = nn.Buffer(torch.zeros(()), persistent=False)  # steps so far; a CUDA graph would freeze an int
        critic = mlp(H, H, H, H, num_actions * args.num_quantiles, gain=0)
        self.critic = nn.Sequential(critic, nn.Unflatten(-1, (num_actions, -1)))
        self.action_scale = args.action_scale
        self.backward_lstm = nn.LSTM(H + 1, H)
        self.backward_lstm.get_parameter("bias_hh_l0").data[H : 2 * H] += 3  # opens the forget gate, for long sums
        self.tau_network = mlp(2 * H + num_actions, H, H, H, H, args.num_quantiles, gain=0.01)
        # With these weights random, τ̂ would vary arbitrarily with actions and later states, which the policy exploits.
        self.backward_lstm.get_parameter("weight_ih_l0").data[:, :H] = 0
        self.tau_network.get_parameter("0.weight").data[:, H : H + num_actions] = 0

    def act(self, obs: Tensor, last_reward: Tensor, memory: Any = None) -> tuple[Tensor, Any]:
        """Play one step: sample an action for each copy, [B], and return the LSTM's memory for the next step."""
        inputs = torch.cat([self.encoder(obs), last_reward.unsqueeze(-1)], -1)
        memory = memory or [inputs.new_zeros(len(obs), self.lstm.hidden_size)] * 2
        memory = torch.lstm_cell(inputs, memory, *self.lstm.all_weights[0])  # nn.LSTM is slow on a single step
        logits = self.policy(self.torso(memory[0]))
        return (logits - torch.rand_like(logits).log().neg().log()).argmax(1), memory  # a Gumbel-max sample

    def forward(self, observations: Tensor, rewards: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Read whole episodes. Return the states X_t [T, B, H], log π(· | X_t) [T, B, A] and V(X_t) [T, B]."""
        encoded = self.encoder(observations.flatten(0, 1)).unflatten(0, rewards.shape)
        last_rewards = F.pad(rewards[:-1], (0, 0, 1, 0))
        states, _ = self.lstm(torch.cat([encoded, last_rewards.unsqueeze(-1)], -1))
        features = self.torso(states)
        return states, self.policy(features).log_softmax(-1), self.value(features).squeeze(-1)

    def quantiles(self, states: Tensor, values: Tensor) -> Tensor:
        """Each action's quantiles Q(x, a, τ_i), [..., A, m], as rising offsets from V(x) (Appendix C)."""
        raw = shrink(self.critic(states), self.action_scale)
        # The first output is the quantiles' mean offset, of either sign. The others give the gaps between them.
        heights = F.pad(F.softplus(raw[..., 1:].contiguous()).cumsum(-1), (1, 0))
        return values[..., None, None] + raw[..., :1] + heights - heights.mean(-1, keepdim=True)

    def hindsight(self, states: Tensor, rewards: Tensor, mask: Tensor) -> Tensor:
        """The hindsight feature φ_t, [T, B, H]: a backward LSTM's summary of the states and rewards after A_t."""
        following = F.pad(states[1:] * mask[1:].unsqueeze(-1), (0, 0, 0, 0, 0, 1))  # 0 after the end
        inputs = torch.cat([following, rewards.unsqueeze(-1)], -1)
        # Reverse each episode within its own length, so that padding stays last. Doing so twice restores the order.
        t = torch.arange(len(mask), device=mask.device).unsqueeze(1)
        reverse = ((mask.sum(0) - 1 - t) % len(mask)).unsqueeze(-1)
        features, _ = self.backward_lstm(inputs.gather(0, reverse.expand_as(inputs)))
        return features.gather(0, reverse.expand_as(features))


class Episodes(NamedTuple):
    observations: Tensor  # [T, B, ...]
    actions: Tensor  # [T, B]
    rewards: Tensor  # [T, B], 0 after an episode's end
    mask: Tensor  # [T, B], False after an episode's end


@torch.no_grad()
def rollout(agent: Agent, tasks: envs.Batch) -> Episodes:
    """Play one whole episode in each copy of the task."""
    obs, _ = tasks.reset()
    reward = torch.zeros(tasks.num_envs, device=tasks.device)
    over = reward.bool()
    memory = None
    steps = []
    while not tasks.finished:
        action, memory = agent.act(obs, reward, memory)
        next_obs, reward, next_over, _, _ = tasks.step(action)
        steps.append((obs, action, reward, ~over))
        obs, over = next_obs, next_over
    return Episodes(*map(torch.stack, zip(*steps, strict=True)))


def compute_loss(agent: Agent, episodes: Episodes, args: Args) -> tuple[Tensor, dict, dict]:
    """Return the loss to minimise, means for the logs, and each step's estimates for benchmark/luck.py."""
    observations, actions, rewards, mask = episodes
    states, log_probs, values = agent(observations, rewards)
    probs = log_probs.exp()
    taken = F.one_hot(actions, probs.shape[-1]).to(probs.dtype)  # [T, B, A]
    next_values = F.pad((values.detach() * mask)[1:], (0, 0, 0, 1))  # detached, since they are part of a target
    bootstrapped = rewards + args.gamma * (1 - args.gae_lambda) * next_values
    returns = discounted_returns(bootstrapped, args.gamma * args.gae_lambda)  # at λ = 1, the paper's return Z_t
    logs = {"value_loss": masked_mean((returns - values).square(), mask)}

    # V is detached, so that only the value loss trains it. The quantile loss trains the offsets from V.
    quantiles = agent.quantiles(states, values.detach())  # [T, B, A, m]
    taken_quantiles = (taken.unsqueeze(-1) * quantiles).sum(-2)
    logs["quantile_loss"] = masked_mean(quantile_loss(taken_quantiles, returns, args.kappa), mask)
    level = luck_level(taken_quantiles.detach(), returns)  # detached: only the quantile loss trains the critic

    # The τ-network learns to predict that luck level from the rest of the episode, and its prediction replaces it.
    # The states are detached, so that its loss trains the backward LSTM but does not change the policy.
    hindsight = agent.hindsight(states.detach(), rewards, mask)  # φ_t
    level_logits = agent.tau_network(torch.cat([states.detach(), taken, hindsight], -1))  # [T, B, m]
    target = level_weights(level, level_logits)  # τ̂ as a two-hot target over the m levels, the paper's η̂_t
    logs["hindsight_loss"] = masked_mean(-(target * level_logits.log_softmax(-1)).sum(-1), mask)
    level = hindsight_level(level_logits, args.hindsight_level)
    baseline = luck_baseline(quantiles, probs, level)

    advantage = (returns - baseline).detach()  # detached, so that the policy loss does not train the baseline
    t = torch.arange(len(rewards), device=rewards.device).unsqueeze(1)
    discount = args.gamma**t if args.discount_gradient else 1
    logs["policy_loss"] = masked_mean(-discount * advantage * (taken * log_probs).sum(-1), mask)
    logs["entropy"] = masked_mean(-(probs * log_probs).sum(-1), mask)
    logs["variance_ratio"] = masked_variance(advantage, mask) / masked_variance(returns - values, mask)
    ent_coef = args.ent_coef + args.explore_coef * (1 - agent.step / args.explore_steps).clamp(min=0)

    loss = args.pg_coef * logs["policy_loss"] - ent_coef * logs["entropy"]
    loss += args.vf_coef * logs["value_loss"]
    loss += args.quantile_coef * logs["quantile_loss"]
    loss += args.hindsight_coef * logs["hindsight_loss"]
    return loss, logs, {"advantage": advantage, "quantiles": taken_quantiles, "level": level}


def make_optimizer(agent: Agent, args: Args) -> torch.optim.Optimizer:
    cuda = agent.step.is_cuda
    warnings.filterwarnings("ignore", ".*capturable=True")  # the first updates run before the graph is captured
    if args.optimizer == "adam":
        return torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True, capturable=cuda)
    return torch.optim.RMSprop(agent.parameters(), args.learning_rate, alpha=0.99, eps=1e-8, capturable=cuda)


def update(agent: Agent, tasks: envs.Batch, optimizer: torch.optim.Optimizer, args: Args) -> dict[str, Tensor]:
    """Play a batch and take one gradient step on it. It copies no value to Python, so CUDA can capture it."""
    with torch.autocast("cpu", enabled=uses_bf16(args, tasks)):
        episodes = rollout(agent, tasks)
    # A new autocast context is needed: the one above cached bf16 weights under no_grad, which give no gradient.
    with torch.autocast("cpu", enabled=uses_bf16(args, tasks)):
        loss, logs, _ = compute_loss(agent, episodes, args)
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm or tasks.max_grad_norm)
    optimizer.step()
    logs = tasks.results() | logs | {"loss": loss, "grad_norm": norm, "steps": episodes.mask.sum()}
    return {name: torch.as_tensor(value).detach() for name, value in logs.items()}


# The algorithm ends here, and you may stop reading. The rest runs it, and is the same in every script.

SCRIPT = Path(__file__).stem
FORMAT = 6  # the version of the run folder
ROWS = 250  # how many times a run logs and saves; a very long run does so every 2e6 steps
MAY_CHANGE = {"total_timesteps", "num_threads", "num_workers", "bf16", "cuda_graph"}  # when a run is resumed
LIMITS = {  # the range of each setting, by how its name ends
    ("_coef", "_noise", "_scale", "_rate", "kappa"): (0, 1e9),
    ("gamma", "gae_lambda"): (0, 1),
    ("reward_scale", "max_grad_norm"): (1e-30, 1e9),
    ("total_timesteps", "explore_steps"): (1, 1e15),
    ("num_threads", "num_workers", "num_quantiles"): (1, 1024),
    ("num_envs",): (1, 2**18),
    ("hidden_size",): (8, 4096),
    ("seed",): (0, 2**32 - 1),
}


class RunError(Exception):
    """The run cannot start or go on; the message names the cause."""


def settle(args: Args) -> None:
    """Turn the settings into plain Python values, put the task's own in place of None, and check each."""
    args.env = envs.spelling(args.env)
    args.env_kwargs = tuple(map(str, envs.merge_kwargs(args.env_kwargs)))
    defaults = {} if args.resume else envs.defaults(args.env)  # on resuming, None stands for the run's value
    for field in fields(args):
        name, value = field.name, getattr(args, field.name)
        value = defaults.get(name) if value is None else value
        value = value.item() if isinstance(value, np.generic) else value
        setattr(args, name, Path(value) if value and field.type in (Path, Path | None) else value)
        if get_origin(field.type) is Literal and value not in get_args(field.type):
            raise RunError(f"{name} must be one of {get_args(field.type)}, not {value!r}")
        for endings, (low, high) in LIMITS.items():
            if name.endswith(endings) and value is not None and not low <= value <= high:
                raise RunError(f"{name} must be from {low:.10g} to {high:.10g}, not {value}")


def read_checkpoint(run_dir: Path | str) -> dict[str, Any]:
    saved = torch.load(Path(run_dir, "checkpoint.pt").expanduser(), "cpu", weights_only=True)
    if (saved["script"], saved["format"]) != (SCRIPT, FORMAT):
        advice = f": run python benchmark/migrate.py {str(run_dir)!r}" if saved["format"] < FORMAT else ""
        raise RunError(f"{run_dir} is from {saved['script']}.py, in format {saved['format']}{advice}")
    return saved


def resumed(args: Args, stored: dict[str, Any], defaults: Args) -> Args:
    """The `stored` settings of a run, with the changes that `args` asks for. A value at its default asks for none."""
    asked = {name: value for name, value in vars(args).items() if value != getattr(defaults, name)}
    old, new = Args(**stored), Args(**stored | asked)
    for name in stored.keys() - MAY_CHANGE:
        if getattr(new, name) != getattr(old, name):
            raise RunError(f"--resume cannot change {name}, which was {stored[name]}")
    if new.total_timesteps < old.total_timesteps:
        raise RunError(f"--resume cannot lower total_timesteps, which was {old.total_timesteps:g}")
    return new


def uses_bf16(args: Args, tasks: envs.Batch) -> bool:
    """bfloat16 is faster only on a CPU that has instructions for it, and only when the matrices are large."""
    supported = tasks.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return args.bf16 and supported and tasks.num_envs * args.hidden_size**2 >= 2**19


def build(args: Args, saved: dict[str, Any]) -> tuple[Agent, envs.Batch]:
    """The agent and its task: new, or as the checkpoint `saved` has them."""
    torch.manual_seed(args.seed)  # the run's one random stream, for weights, actions and task
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False  # so that a GPU computes in fp32 too
    options = args.noise_scale, args.reward_noise, args.reward_scale, args.env_kwargs, args.gamma
    tasks = envs.make(args.env, args.num_envs, args.device, *options, saved.get("task"), args.num_workers)
    agent = Agent(tasks.obs_shape, tasks.num_actions, args).to(tasks.device)
    agent.load_state_dict(saved.get("agent", agent.state_dict()))
    return agent, tasks


def repeat(work: Callable[[], dict[str, Tensor]], capture: bool) -> Generator[dict[str, Tensor]]:
    """Yield the result of `work` for ever. With `capture`, each call after the third replays one CUDA graph."""
    while not capture:
        yield work()
    stream = torch.cuda.Stream()
    for _ in range(3):  # ordinary updates, which also set up the optimiser's state and the CUDA libraries
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            logs = work()
        stream.synchronize()
        yield logs
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):  # records without running
        logs = work()
    while True:
        graph.replay()
        yield logs


def save(folder: Path, checkpoint: dict[str, Any]) -> None:
    """Write the checkpoint, its settings and its rows. Each file is replaced atomically, so a kill cuts none short."""
    state, table = io.BytesIO(), io.StringIO()
    torch.save(checkpoint, state)
    about = json.dumps({key: checkpoint[key] for key in ("format", "script", "args", "versions")}, indent=2)
    columns = list({name: None for row in checkpoint["rows"] for name in row})
    csv.writer(table).writerows([columns, *(map(row.get, columns) for row in checkpoint["rows"])])
    files = {"checkpoint.pt": state.getvalue(), "args.json": about.encode(), "metrics.csv": table.getvalue().encode()}
    for name, data in files.items():
        with open(folder / ".partial", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(folder / ".partial", folder / name)


def train(args: Args, defaults: Args | None = None) -> Path:
    """Train, or go on training, and return the run folder. On resuming, values equal to `defaults` are ignored."""
    args = replace(args)  # a copy, which is checked again
    if args.resume and not args.run_dir:
        raise RunError("--resume needs --run-dir")
    name = f"{args.env[:80]}__{args.exp_name[:80]}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(args.run_dir or "runs/" + re.sub(r"[^\w-]", "_", name)).expanduser()
    saved = read_checkpoint(folder) if args.resume else {}
    args = resumed(args, saved["args"], defaults or Args(resume=True)) if saved else args
    total = args.total_timesteps = math.ceil(args.total_timesteps)
    settings = {name: value for name, value in vars(args).items() if name not in ("device", "run_dir", "resume")}
    settings |= {name: str(value) for name, value in settings.items() if isinstance(value, Path)}
    versions = {name: version(name) for name in ("torch", "numpy", "gymnasium", "tyro")}
    about = {"format": FORMAT, "script": SCRIPT, "args": settings, "versions": versions}

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_flush_denormal, False)
        torch.set_num_threads(args.num_threads)
        torch.set_flush_denormal(True)  # a confident policy's gradients underflow, which slows a CPU
        agent, tasks = build(args, saved)
        stack.callback(tasks.close)
        optimizer = make_optimizer(agent, args)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.get("optimizer", {})})
        rng: Any = torch.cuda if agent.step.is_cuda else torch
        rng.set_rng_state(saved.get("rng", {}).get(tasks.device.type, rng.get_rng_state()))
        step, rows = saved.get("step", 0), saved.get("rows", [])

        def checkpoint() -> dict[str, Any]:
            return about | {
                "agent": agent.state_dict(),
                "task": tasks.state_dict(),
                "optimizer": optimizer.state_dict()["state"],
                "rng": saved.get("rng", {}) | {tasks.device.type: rng.get_rng_state()},
                "step": step,
                "rows": rows,
            }

        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / ".lock", timeout=0))
        if not saved and any(folder.glob("[!.]*")):
            raise RunError(f"{folder} is not empty: add --resume, or choose another --run-dir")
        where = f"{tasks.device} in {'bf16' if uses_bf16(args, tasks) else 'fp32'}"
        print(f"{SCRIPT}.py on {where}, task {args.env} ({tasks.describe()}), folder {folder}", flush=True)
        save(folder, checkpoint())
        (folder / f"source/{step}").mkdir(parents=True, exist_ok=True)
        for file in (__file__, *envs.sources(args.env)):  # at each start, since they may be edited in between
            shutil.copyfile(file, folder / f"source/{step}" / Path(file).name)
        board = stack.enter_context(SummaryWriter(str(folder.resolve()), purge_step=step + 1))
        board.add_text("hyperparameters", textwrap.indent(json.dumps(settings, indent=0), "    "), step)
        bar = stack.enter_context(tqdm(total=total, initial=step, unit="step", unit_scale=True))

        capture = args.cuda_graph and agent.step.is_cuda and tasks.on_device
        updates = stack.enter_context(closing(repeat(lambda: update(agent, tasks, optimizer, args), capture)))
        num_rows = max(ROWS, total // 2_000_000)
        while step < total:
            start, first_step, batches = time.monotonic(), step, []
            while step * num_rows // total == first_step * num_rows // total:
                agent.step.fill_(step)
                batches.append({name: value.item() for name, value in next(updates).items()})
                if not math.isfinite(batches[-1]["loss"] + batches[-1]["grad_norm"]):
                    raise RunError(f"the loss is not finite at step {step}; {folder} has the last good checkpoint")
                step += batches[-1].pop("steps")
                bar.update(min(step, total) - bar.n)
            row = {name: fmean(batch[name] for batch in batches) for name in batches[0]}
            row["SPS"] = round((step - first_step) / (time.monotonic() - start))
            row["episodes"] = len(batches) * tasks.num_envs
            rows.append({"global_step": step, **row})
            save(folder, checkpoint())  # before logging, so that a full disk raises here and not in a thread
            for name, value in row.items():
                board.add_scalar(("losses/" if name.endswith(("loss", "entropy")) else "charts/") + name, value, step)
            board.flush()
            bar.set_postfix(score=f"{row['score']:.3f}")

    steps_in_last_tenth = np.diff(np.maximum([0, *(row["global_step"] for row in rows)], 0.9 * step))
    score = fmean([row["score"] for row in rows], steps_in_last_tenth.tolist())
    print(f"score {score:.3f} over the last tenth of the run: {folder}")
    return folder


def parse(flags: list[str]) -> tuple[Args, Args | None]:
    """The arguments of `train`. With --resume, the flags are read again with the run's settings as their defaults."""
    args = tyro.cli(Args, args=flags)
    defaults = Args(**read_checkpoint(args.run_dir)["args"], resume=True) if args.resume and args.run_dir else None
    return tyro.cli(Args, args=flags, default=defaults) if defaults else args, defaults


if __name__ == "__main__":
    try:
        train(*parse(sys.argv[1:]))
    except Timeout as error:
        sys.exit(f"error: another process is using {Path(error.lock_file).parent}")
    except (RunError, envs.TaskError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped: to go on, give --resume, and the folder above as --run-dir")
