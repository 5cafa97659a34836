"""Counterfactual credit assignment: the CCA of "Quantile Credit Assignment" (Section 5.2, Appendix D.1.2).

    ∇V = E Σ_t γ^t ∇log π(A_t | X_t) (Z_t − V(X_t, Φ_t)),  Φ_t trained to be independent of A_t given X_t

Shapes: T steps, B episodes, A actions, H hidden units.
"""

import csv
import json
import math
import os
import re
import shutil
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # or torch's idle threads spin, and stall any other run

import filelock
import torch
import torch.nn.functional as F
import tyro
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs

Size = Annotated[float, Field(ge=0, le=1e9)]
Steps = Annotated[float, Field(ge=1, le=1e15)]
Positive = Annotated[float, Field(gt=0, le=1e9)]


@dataclass(init=False)
class Args:
    """The defaults are Table 1's, unless the task has its own or the run is resumed: see `settle`."""

    env: envs.Name = "rktd"  # hvktd, rktd, combinatorial, a Gymnasium id, or my_module:MyTask-v0
    env_kwargs: envs.Kwargs = ()  # the task's arguments, each as name=value
    noise_scale: Size = 1.0  # multiplies the reward noise of the paper's tasks; 0 leaves the means
    reward_noise: Size = 0.0  # standard deviation of Gaussian noise added to your task's rewards
    reward_scale: Positive | None = None  # multiplies your task's rewards; None normalises them
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # seeds the weights, the actions and the task
    total_timesteps: Steps | None = None  # None is the paper's budget, or 1e6 on your task
    device: str = "auto"  # cpu, cuda or cuda:N; auto is CUDA when there is one
    num_threads: Annotated[int, Field(ge=1, le=1024)] = 1  # for torch; the command line gives a paper's task up to 4
    num_workers: Annotated[int, Field(ge=1, le=1024)] = 1  # processes that share a slow Gymnasium task's copies
    bf16: bool = False  # on a CPU, multiply in bfloat16; for episodes of at most 256 steps
    cuda_graph: bool = True  # on CUDA, capture the update once and replay it; turn off to debug
    exp_name: str = Path(__file__).stem  # names the run in its folder and in plots
    run_dir: Path | None = None  # None is runs/{env}__{exp_name}__{seed}__{time}
    resume: bool = False  # go on from the checkpoint in --run-dir, with its settings

    num_envs: Annotated[int, Field(ge=1, le=2**18)] | None = None  # None is 256, or 16 on your task
    hidden_size: Annotated[int, Field(ge=8, le=4096)] = 128  # the paper's; every width scales with it
    layer_norm: bool = False  # normalise the encoder's output; not in the paper
    optimizer: Literal["adam", "rmsprop"] = "rmsprop"  # the paper's is rmsprop
    learning_rate: Size = 5e-4  # the same for every network
    max_grad_norm: Positive | None = None  # clips the gradient; not in the paper
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.9999  # discount factor
    discount_gradient: bool = True  # weight step t by γ^t, as Eq. 1 does
    pg_coef: Size = 1.0  # policy cost
    ent_coef: Size = 0.01  # entropy cost
    explore_coef: Size = 0.0  # further entropy cost at the start of a run; not in the paper
    explore_steps: Steps = 1e7  # it falls in a straight line to 0 at this step
    vf_coef: Size = 0.01  # forward baseline cost
    residual_coef: Size = 0.01  # hindsight residual baseline cost
    classifier_coef: Size = 0.005  # hindsight classifier cost
    independence_coef: Size = 100.0  # action independence cost

    def __init__(self, **given: Any) -> None:
        vars(self).update(vars(settle(given)))


def discounted_returns(rewards: Tensor, gamma: float) -> Tensor:
    """Z_t = Σ_{s≥t} γ^(s−t) R_s, [T, B] from [T, B]."""
    returns = [rewards[-1]]
    for t in reversed(range(len(rewards) - 1)):
        returns.append(rewards[t].add(returns[-1], alpha=gamma))
    return torch.stack(returns[::-1])


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean over the steps that were played."""
    return (x * mask).sum() / mask.sum()


def masked_variance(x: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((x - masked_mean(x, mask)).square(), mask) + 1e-12  # so that 0 / 0 is 1


class Output(nn.Linear):
    """A network's last layer, in fp32 even with --bf16: a signal of 0.05 can ride on returns of ±25."""

    @torch.autocast("cpu", enabled=False)
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def mlp(*sizes: int, gain: float | None = None) -> nn.Sequential:
    """Linear layers with a ReLU after each. Given a `gain`, the last is a plain output of that scale."""
    layers = nn.Sequential()
    for depth, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        is_output = gain is not None and depth == len(sizes)
        linear = Output(inputs, outputs) if is_output else nn.Linear(inputs, outputs)
        nn.init.orthogonal_(linear.weight, gain if is_output else math.sqrt(2))  # type: ignore[arg-type]
        nn.init.zeros_(linear.bias)
        layers.extend([linear] if is_output else [linear, nn.ReLU()])
    return layers


class Convolution(nn.Conv2d):
    """3×3 and unpadded, with a ReLU, on [B, height, width, channels]."""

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
        self.lstm = nn.LSTMCell(H + 1, H)
        self.torso = mlp(H, 2 * H, 2 * H)
        self.policy = mlp(2 * H, num_actions, gain=0.01)
        self.value = mlp(2 * H, 1, gain=1)
        self.step = nn.Buffer(torch.zeros(()), persistent=False)  # a tensor, so that a CUDA graph sees it
        self.backward_lstm = nn.LSTMCell(H + 1, H)
        self.backward_lstm.bias_hh.data[H : 2 * H] += 3  # forget slowly: a return is a long sum
        self.residual = mlp(2 * H, H, H, H, 1, gain=0.01)
        self.classifier = mlp(2 * H, 2 * H, 2 * H, 2 * H, 2 * H, num_actions, gain=0.01)

    def hindsight(self, states: Tensor, rewards: Tensor, mask: Tensor) -> Tensor:
        """φ_t, [T, B, H]: a backward LSTM's summary of (X_{s+1}, R_s) for s ≥ t, so of all of Z_t."""
        following = F.pad(states[1:] * mask[1:].unsqueeze(-1), (0, 0, 0, 0, 0, 1))  # 0 after the end
        inputs = torch.cat([following, rewards.unsqueeze(-1)], -1)
        memory = None
        features = []
        for t in reversed(range(len(inputs))):
            memory = [part * mask[t].unsqueeze(-1) for part in self.backward_lstm(inputs[t], memory)]
            features.append(memory[0])
        return torch.stack(features[::-1])


class Episodes(NamedTuple):
    states: Tensor  # [T, B, H], X_t: the forward LSTM's output
    log_probs: Tensor  # [T, B, A], log π(· | X_t)
    values: Tensor  # [T, B], V(X_t)
    actions: Tensor  # [T, B]
    rewards: Tensor  # [T, B], 0 after an episode's end
    mask: Tensor  # [T, B], False after an episode's end


def rollout(agent: Agent, tasks: envs.Batch) -> Episodes:
    """One whole episode in each copy. Autograd stays on, so learning reuses the pass that acted."""
    obs, _ = tasks.reset()
    reward = torch.zeros(tasks.num_envs, device=tasks.device)
    over = reward.bool()
    memory = None
    steps = []
    while not tasks.finished:
        memory = agent.lstm(torch.cat([agent.encoder(obs), reward.unsqueeze(1)], 1), memory)
        features = agent.torso(memory[0])
        logits = agent.policy(features)
        action = (logits - torch.rand_like(logits).log().neg().log()).argmax(1)  # Gumbel-max: A ~ π
        playing = ~over
        obs, reward, over, _, _ = tasks.step(action)
        steps.append((memory[0], logits, agent.value(features), action, reward, playing))
    states, logits, values, actions, rewards, mask = map(torch.stack, zip(*steps, strict=True))
    return Episodes(states, logits.log_softmax(-1), values.squeeze(-1), actions, rewards, mask)


def compute_loss(agent: Agent, episodes: Episodes, args: Args) -> tuple[Tensor, dict, dict]:
    """The loss to minimise, means for the logs, and each step's estimates for benchmark/luck.py."""
    states, log_probs, values, actions, rewards, mask = episodes
    probs = log_probs.exp()
    taken = F.one_hot(actions, probs.shape[-1]).to(probs.dtype)  # [T, B, A]
    returns = discounted_returns(rewards, args.gamma)
    logs = {"value_loss": masked_mean((returns - values).square(), mask)}

    # The three hindsight losses take the forward pass as given: they shape Φ, not the state, policy or value.
    prior = log_probs.detach()
    hindsight = agent.hindsight(states.detach(), rewards, mask)  # Φ_t
    informed = torch.cat([states.detach(), hindsight], -1)
    baseline = values.detach() + agent.residual(informed).squeeze(-1)
    logs["residual_loss"] = masked_mean((returns - baseline).square(), mask)
    # h(a | x, Φ) learns to tell the action from Φ. If its loss could move Φ, Φ would give the action away.
    guess = (prior + agent.classifier(informed.detach())).log_softmax(-1)
    logs["classifier_loss"] = masked_mean(-(taken * guess).sum(-1), mask)
    # The last loss moves Φ alone. If it could move the classifier, going blind would be the easy way out.
    frozen = {name: weight.detach() for name, weight in agent.classifier.named_parameters()}
    frozen_guess = (prior + torch.func.functional_call(agent.classifier, frozen, informed)).log_softmax(-1)
    # log h(A)/π(A) + KL(π ‖ h). The KL alone never sees A, and has almost no gradient when Φ leaks only a little.
    logs["independence_loss"] = masked_mean(((taken - prior.exp()) * (frozen_guess - prior)).sum(-1), mask)

    advantage = (returns - baseline).detach()  # a weight on ∇log π, whose loss must not move the baseline
    t = torch.arange(len(rewards), device=rewards.device).unsqueeze(1)
    discount = args.gamma**t if args.discount_gradient else 1
    logs["policy_loss"] = masked_mean(-discount * advantage * (taken * log_probs).sum(-1), mask)
    logs["entropy"] = masked_mean(-(probs * log_probs).sum(-1), mask)
    logs["variance_ratio"] = masked_variance(advantage, mask) / masked_variance(returns - values, mask)
    ent_coef = args.ent_coef + args.explore_coef * (1 - agent.step / args.explore_steps).clamp(min=0)

    loss = args.pg_coef * logs["policy_loss"] - ent_coef * logs["entropy"]
    loss += args.vf_coef * logs["value_loss"]
    loss += args.residual_coef * logs["residual_loss"]
    loss += args.classifier_coef * logs["classifier_loss"]
    loss += args.independence_coef * logs["independence_loss"]
    return loss, logs, {"advantage": advantage}


# The algorithm ends here. The rest is the same in every script: settings, run folder and loop.

SCRIPT = Path(__file__).stem
SETTINGS = TypeAdapter(Args)
FORMAT = 5
ROWS = 250  # logs and checkpoints in a run; a very long one has one for every 2e6 steps
TASK_SIZES = "num_envs", "total_timesteps"  # for these, None counts as left out


class RunError(Exception):
    """The run cannot start or go on; the message names the cause."""


def read_checkpoint(run_dir: Path | str) -> dict[str, Any]:
    path = Path(run_dir, "checkpoint.pt")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify checksums
                raise zipfile.BadZipFile
        saved = torch.load(path, "cpu", weights_only=True)
        found = saved["script"], saved["format"]
    except Exception as error:
        raise RunError(f"{path} is missing or damaged ({type(error).__name__})") from error
    if found != (SCRIPT, FORMAT):
        advice = f": run python benchmark/migrate.py {str(run_dir)!r}" if found[1] < FORMAT else ""
        raise RunError(f"{path} is from {found[0]}.py, in format {found[1]}{advice}")
    return saved


def settle(given: dict[str, Any]) -> Args:
    """Checked settings. What is left out comes from a resumed run's checkpoint, or else from the task."""
    if given.get("resume") and not given.get("run_dir"):
        raise RunError("--resume needs --run-dir")
    stored = read_checkpoint(given["run_dir"])["args"] if given.get("resume") else {}
    given = {name: value for name, value in given.items() if value is not None or name not in TASK_SIZES}
    inherited = stored or envs.defaults(given.get("env", Args.env))
    try:
        args = SETTINGS.validate_python(inherited | given, extra="forbid")
    except ValidationError as error:
        first = error.errors()[0]
        raise RunError(f"{flag(first['loc'][0])} {first['input']!r}: {first['msg']}") from None
    may_change = {"total_timesteps", "num_threads", "num_workers", "bf16", "cuda_graph"}
    asked = SETTINGS.dump_python(args, mode="json", exclude=may_change)
    for name in asked.keys() & stored.keys():
        if asked[name] != stored[name]:
            raise RunError(f"--resume cannot change {flag(name)}, which was {stored[name]}")
    if (args.total_timesteps or 0) < stored.get("total_timesteps", 0):
        raise RunError(f"--resume cannot lower --total-timesteps, which was {stored['total_timesteps']:g}")
    return args


def flag(name: Any) -> str:
    return f"--{name}".replace("_", "-")


def build(args: Args, saved: dict[str, Any]) -> tuple[Agent, envs.Batch]:
    """The agent and its task: new, or as the checkpoint `saved` has them."""
    torch.manual_seed(args.seed)  # the run's one random stream, for weights, actions and task
    options = args.noise_scale, args.reward_noise, args.reward_scale, args.env_kwargs, args.gamma
    tasks = envs.make(args.env, args.num_envs, args.device, *options, saved.get("task"), args.num_workers)
    agent = Agent(tasks.obs_shape, tasks.num_actions, args).to(tasks.device)
    if saved:
        agent.load_state_dict(saved["agent"])
    tasks.prepare(agent)
    return agent, tasks


def make_optimizer(agent: Agent, args: Args) -> torch.optim.Optimizer:
    cuda = agent.step.is_cuda
    warnings.filterwarnings("ignore", ".*capturable=True")  # the first updates run before the capture
    if args.optimizer == "adam":
        return torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True, capturable=cuda)
    return torch.optim.RMSprop(agent.parameters(), args.learning_rate, alpha=0.99, eps=1e-8, capturable=cuda)


def update(agent: Agent, tasks: envs.Batch, optimizer: torch.optim.Optimizer, args: Args) -> dict[str, Tensor]:
    """Learn from one batch. Nothing is read back to the host, so a CUDA graph can hold it all."""
    with torch.autocast("cpu", enabled=args.bf16):
        episodes = rollout(agent, tasks)
        loss, logs, _ = compute_loss(agent, episodes, args)
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm or math.inf)
    optimizer.step()
    logs = tasks.results() | logs | {"loss": loss, "grad_norm": norm, "steps": episodes.mask.sum()}
    return {name: value.detach() for name, value in logs.items()}


def repeat(work: Callable[[], dict[str, Tensor]], capture: bool) -> Iterator[dict[str, Tensor]]:
    """The results of `work`, for ever; with `capture`, from the fourth on by replaying one CUDA graph."""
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


def claim(folder: Path, resume: bool) -> filelock.AcquireReturnProxy:
    folder.mkdir(parents=True, exist_ok=True)
    if not resume and set(os.listdir(folder)) - {".lock", "checkpoint.tmp"}:
        raise RunError(f"{folder} is not empty: add --resume, or choose another --run-dir")
    try:
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise RunError(f"{folder} is locked. If no run is using it, this disk has no flock: delete .lock") from None


def save(folder: Path, checkpoint: dict[str, Any]) -> None:
    """Replace the checkpoint in one step, so that a kill leaves the one before."""
    with open(folder / "checkpoint.tmp", "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(folder / "checkpoint.tmp", folder / "checkpoint.pt")


def start_logs(folder: Path, args: Args, step: int) -> SummaryWriter:
    """Record the source and the settings, and empty both logs, which the checkpoint's rows then refill."""
    source = folder / f"source/{step}"  # a copy at each start, since the script may be edited in between
    source.mkdir(parents=True, exist_ok=True)
    for file in (__file__, *envs.sources(args.env)):
        shutil.copyfile(file, source / Path(file).name)
    settings = SETTINGS.dump_python(args, mode="json")
    versions = {name: version(name) for name in ("torch", "numpy", "gymnasium", "tyro")}
    about = {"format": FORMAT, "script": SCRIPT, "args": settings, "versions": versions}
    (folder / "args.json").write_text(json.dumps(about, indent=2))
    for old_log in (*folder.glob("metrics.csv"), *folder.glob("events.out.tfevents.*")):
        old_log.unlink()
    board = SummaryWriter(str(folder.resolve()), flush_secs=10)
    table = "".join(f"\n|{name}|`{value!r}`|" for name, value in settings.items())
    board.add_text("hyperparameters", "|param|value|\n|-|-|" + table)
    return board


def log(folder: Path, board: SummaryWriter, row: dict[str, float], columns: list[str]) -> None:
    with open(folder / "metrics.csv", "a", newline="") as file:
        table = csv.DictWriter(file, columns, extrasaction="ignore")
        if file.tell() == 0:
            table.writeheader()
        table.writerow(row)
    for name in row.keys() - {"global_step"}:
        group = "losses" if name.endswith(("loss", "entropy")) else "charts"
        board.add_scalar(f"{group}/{name}", row[name], row["global_step"])


def train(args: Args) -> Path:
    """Train, or go on training, and return the run folder."""
    args = replace(args)  # checked again, in case it was edited
    saved = read_checkpoint(str(args.run_dir)) if args.resume else {}
    name = f"{args.env[:80]}__{args.exp_name[:80]}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = args.run_dir or Path("runs", re.sub(r"[^\w-]", "_", name))
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
        torch.set_num_threads(args.num_threads)
        torch.set_flush_denormal(True)  # a confident policy's gradients underflow, which slows a CPU
        agent, tasks = build(args, saved)
        stack.callback(tasks.close)
        if args.bf16 and tasks.horizon > 256:  # its 8 bits cannot sum more steps' gradients
            raise RunError("--bf16 needs a time limit of 256 steps or fewer: give --no-bf16, or max_episode_steps")
        total = math.ceil(args.total_timesteps or tasks.budget)
        args = replace(args, total_timesteps=total, num_envs=tasks.num_envs, device=str(tasks.device), run_dir=folder)
        optimizer = make_optimizer(agent, args)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.get("optimizer", {})})
        rng: Any = torch.cuda if agent.step.is_cuda else torch
        streams = saved.get("rng", {})
        rng.set_rng_state(streams.get(tasks.device.type, rng.get_rng_state()))
        rows = saved.get("rows", [])
        step = saved.get("step", 0)

        def checkpoint() -> dict[str, Any]:
            return {
                "format": FORMAT,
                "script": SCRIPT,
                "args": SETTINGS.dump_python(args, mode="json", exclude={"device", "run_dir", "resume"}),
                "agent": agent.state_dict(),
                "task": tasks.state_dict(),
                "optimizer": optimizer.state_dict()["state"],
                "rng": streams | {tasks.device.type: rng.get_rng_state()},
                "step": step,
                "rows": rows,
            }

        stack.enter_context(claim(folder, args.resume))
        print(f"{SCRIPT}.py on {args.device}, task {args.env} (sees {tasks.describe()}), folder {folder}", flush=True)
        save(folder, checkpoint())
        board = stack.enter_context(start_logs(folder, args, step))
        for row in rows:
            log(folder, board, row, list(rows[0]))
        bar = stack.enter_context(tqdm(total=total, initial=step, unit="step", unit_scale=True))
        capture = args.cuda_graph and agent.step.is_cuda and tasks.on_device
        updates = repeat(lambda: update(agent, tasks, optimizer, args), capture)
        parts = max(ROWS, total // 2_000_000)
        while step < total:
            start = time.monotonic()
            first_step = step
            batches = []
            while step * parts // total == first_step * parts // total:
                agent.step.fill_(step)
                batches.append({name: value.item() for name, value in next(updates).items()})
                if not math.isfinite(batches[-1]["loss"] + batches[-1]["grad_norm"]):
                    raise RunError(f"the loss is not finite at step {step}; {folder} has the last good checkpoint")
                step += batches[-1].pop("steps")
                bar.update(min(step, total) - bar.n)
            means = {name: fmean(batch[name] for batch in batches) for name in batches[0]}
            speed = round((step - first_step) / (time.monotonic() - start))
            rows.append({"global_step": step, **means, "SPS": speed, "episodes": len(batches) * tasks.num_envs})
            save(folder, checkpoint())  # before the row, so that a finished table means a finished checkpoint
            log(folder, board, rows[-1], list(rows[0]))
            bar.set_postfix(score=f"{means['score']:.3f}")
    last = rows[-ROWS // 10 :]
    score = fmean(row["score"] for row in last)
    print(f"score {score:.3f} over the last {sum(row['episodes'] for row in last):,} episodes: {folder}")
    return folder


def parse(flags: list[str]) -> Args:
    """Flags over their defaults. Those are the task's or the checkpoint's, so three flags are read first."""

    def defaults(env: str = Args.env, run_dir: Path | None = None, resume: bool = False) -> Args:
        threads = min(torch.get_num_threads(), 4) if env in envs.TASKS | envs.IDS else 1  # they pay on a large batch
        return Args(run_dir=run_dir, resume=True) if resume else Args(env=env, num_threads=threads)

    default, _ = tyro.cli(defaults, args=flags, add_help=False, return_unknown_args=True)
    note = f"--env combinatorial has defaults of its own: {envs.defaults('combinatorial')}"
    return tyro.cli(Args, args=flags, default=default, description=note)


if __name__ == "__main__":
    try:
        train(parse(sys.argv[1:]))
    except (RunError, envs.TaskError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped: to go on, give --resume, and the folder above as --run-dir")
