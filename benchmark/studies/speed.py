"""Measure speed and memory, and print the tables of docs/speed.md.

    python benchmark/studies/speed.py                     # the tables for a CPU
    python benchmark/studies/speed.py --gpu               # the GPU tests, then the table for a GPU
    python benchmark/studies/speed.py --beside ../older   # with pg.py and hqca.py of another checkout as well

Each program is measured in a process of its own. A speed counts the steps played, without padding, in the updates that
follow a warm-up. It leaves out the time to start, to log and to save.
"""

import math
import os
import platform
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.envs.classic_control import CartPoleEnv
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from folders import ROOT, SCRIPTS
from programs import find, in_own_process, load, script

Table = Literal["rktd", "gymnasium", "memory", "tools", "gpu"]
Program = Path | str  # a script's file, or the name of a peer
Update = Callable[[], int]  # plays a batch, learns from it, and returns the number of steps played


@dataclass
class Speed:
    """Measure speed and memory, and print the tables of docs/speed.md."""

    tables: tuple[Table, ...] = ("rktd", "gymnasium", "memory", "tools")  # the tables to print
    gpu: bool = False  # run the GPU tests, and print the gpu table in place of the others
    peers: bool = True  # measure Stable-Baselines3 too, which pip install ".[peers]" installs
    beside: Path | None = None  # a checkout of release 0.8.1 or later, whose pg.py and hqca.py are measured too
    seconds: float = 1.5  # the least time for which each figure of the rktd and gpu tables is measured
    steps: int = 30_000  # the steps for each figure of the gymnasium table; the slow task gets a tenth of them


class Millisecond(CartPoleEnv):
    """CartPole, if a step took a millisecond of CPU time."""

    def step(self, action: Any) -> Any:
        end = time.thread_time() + 1e-3
        while time.thread_time() < end:
            pass
        return super().step(action)


class Balanced(CartPoleEnv):
    """CartPole with a pole that never falls, so that an untrained agent plays episodes as long as a trained one's."""

    def step(self, action: Any) -> Any:
        self.state = self.np_random.uniform(-0.05, 0.05, 4)
        return super().step(action)


class Still(gym.Env):
    """Shows the same array of bytes until its time limit."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.view = self.observation_space.sample()

    def reset(self, **_: Any) -> Any:
        return self.view, {}

    def step(self, action: Any) -> Any:
        return self.view, float(action), False, False, {}


if __name__ == "speed":  # imported as the module of a task, such as speed:Still-v0
    for task in ("Millisecond", "Balanced", "Still"):
        gym.register(f"{task}-v0", f"speed:{task}", max_episode_steps=500)

SLOW = "speed:Millisecond-v0"
GYMNASIUM = {  # each row's task and number of processes
    "CartPole": ("CartPole-v1", 1),
    "Acrobot": ("Acrobot-v1", 1),
    "FrozenLake": ("FrozenLake-v1", 1),
    "Taxi": (next(name for name in gym.registry if name.startswith("Taxi")), 1),
    "MinAtar Breakout": ("minatar_ids:MinAtar/Breakout-v1", 1),
    "CartPole at 1 ms a step": (SLOW, 1),
    "the same with `--num-workers 2`": (SLOW, 2),
}
LARGE = {  # each row's settings
    "16 episodes of 10,000 steps": {"env": "speed:Still-v0", "env_kwargs": ("shape=4,", "max_episode_steps=10000")},
    "16 episodes of 500 frames of 210×160×3": {"env": "speed:Still-v0", "env_kwargs": ("shape=210,160,3",)},
    "2,560 episodes of `rktd`": {"num_envs": 2560},
}


def build(path: Path, **settings: Any) -> tuple[Any, Any, Any, Any]:
    """A script as a module, with its settings, its agent and its task, set up as `train` does."""
    module = load(path)
    args = module.Args(**{"device": "cpu"} | settings)
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)
    return module, args, *module.build(args, {})


def our_update(module: Any, args: Any, agent: Any, tasks: Any) -> Update:
    optimizer = module.make_optimizer(agent, args)
    results = module.repeat(
        lambda: module.update(agent, tasks, optimizer, args), args.cuda_graph and agent.step.is_cuda
    )
    return lambda: {name: value.item() for name, value in next(results).items()}["steps"]  # `train` reads every log


class Encoder(nn.Module):
    """pg.py's encoder, as a features extractor for Stable-Baselines3."""

    def __init__(self, space: gym.Space, width: int) -> None:
        super().__init__()
        pg = script("pg")
        self.features_dim = width
        self.shape = space.shape or (gym.spaces.flatdim(space),)
        self.layers = pg.Agent(self.shape, 1, pg.Args(hidden_size=width)).encoder

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs.view(-1, *self.shape))


def peer_tasks(env: str, num_workers: int) -> tuple[Any, int]:
    """Copies of a task for Stable-Baselines3, and how many steps of each copy go into an update."""
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

    if env != "rktd":
        makers: Any = [partial(gym.make, env)] * 16
        return SubprocVecEnv(makers, "fork") if num_workers > 1 else DummyVecEnv(makers), 128
    batch = script("pg").envs.make(env, 256, "cpu")

    class Batched(VecEnv):
        """Our batched task, which is far quicker than the separate copies that a peer would step by default."""

        def reset(self) -> np.ndarray:
            return batch.reset()[0].numpy()

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = torch.from_numpy(actions)

        def step_wait(self) -> Any:
            obs, reward, over, _, _ = batch.step(self.actions)
            return self.reset() if batch.finished else obs.numpy(), reward.numpy(), over.numpy(), [{}] * self.num_envs

        def unset(self, *args: Any, **kwargs: Any) -> Any:
            return [None] * self.num_envs

        close = get_attr = set_attr = env_method = env_is_wrapped = unset

    return Batched(256, gym.spaces.Box(-1, 1, batch.obs_shape), gym.spaces.Discrete(4)), batch.horizon


def peer_update(name: str, env: str = "rktd", hidden_size: int = 128, num_workers: int = 1) -> tuple[Update, Any]:
    """A peer with as many multiply-adds as pg.py, and one gradient step for each batch. Its tasks are returned too."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import A2C

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    H = hidden_size
    tasks, steps = peer_tasks(env, num_workers)
    policy = {"features_extractor_class": Encoder, "features_extractor_kwargs": {"width": H}, "activation_fn": nn.ReLU}
    shared: dict[str, Any] = {"env": tasks, "n_steps": steps, "policy_kwargs": policy, "device": "cpu", "seed": 1}
    batch_size = steps * tasks.num_envs
    if name == "A2C":
        policy["net_arch"] = {"pi": [4 * H, H, 2 * H, 2 * H], "vf": []}  # the first two layers stand in for the LSTM
        model: Any = A2C("MlpPolicy", **shared)
    else:
        policy["net_arch"] = {"pi": [2 * H, 2 * H], "vf": []}
        policy |= {"lstm_hidden_size": H, "shared_lstm": True, "enable_critic_lstm": False}
        model = RecurrentPPO("MlpLstmPolicy", batch_size=batch_size, n_epochs=1, **shared)

    def update() -> int:
        model.learn(batch_size, reset_num_timesteps=False)
        return batch_size

    return update, tasks


def rate(work: Update, seconds: float = 0, amount: int = 1, warm_up: int = 1) -> float:
    """How much `work` does in a second. It is repeated until it has taken `seconds` and done `amount`."""
    for _ in range(warm_up):
        work()
    start, done = time.perf_counter(), 0
    while done < amount or time.perf_counter() - start < seconds:
        done += work()
    return done / (time.perf_counter() - start)


def speed(program: Program, settings: dict[str, Any], **how_long: Any) -> float:
    """The steps that a program plays and learns from in a second."""
    if isinstance(program, Path):
        module, args, agent, tasks = build(program, **settings)
        update = our_update(module, args, agent, tasks)
    else:
        update, tasks = peer_update(program, **settings)
    result = rate(update, **how_long)
    tasks.close()
    return result


def matmul_rate(device: str) -> float:
    """The fp32 FLOPs a second of one CPU thread or of a GPU, on the best of three sizes of square matrix."""
    torch.set_num_threads(1)

    def multiply(x: Tensor, out: Tensor) -> int:
        torch.mm(x, x, out=out)[0, 0].item()  # reading a value waits for a GPU
        return 2 * len(x) ** 3

    sizes = (256, 512, 1024) if device == "cpu" else (2048, 4096, 8192)
    return max(rate(partial(multiply, *torch.randn(2, n, n, device=device)), 0.5) for n in sizes)


def flops_per_step() -> dict[str, float]:
    """Each script's FLOPs of matrix multiplication in one forward and one backward pass, for one step of `rktd`."""
    flops = {}
    for name in SCRIPTS:
        module, args, agent, tasks = build(find(name), num_envs=2)
        episodes = module.rollout(agent, tasks)
        # The counter cannot see into oneDNN's LSTM.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
            module.compute_loss(agent, episodes, args)[0].backward()
        flops[name] = counter.get_total_flops() / episodes.mask.numel()
    return flops


def peak_mib() -> float:
    status = Path("/proc/self/status")  # on Linux, getrusage would count the parent's memory too
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def row(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else f"{float(f'{cell:.3g}'):,.0f}" for cell in cells), "|")


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def programs(options: Speed, scripts: tuple[str, ...], peers: tuple[str, ...] = ()) -> dict[str, Program]:
    """The programs of a table, by their titles."""
    found: dict[str, Program] = {}
    for name in scripts:
        found[f"`{name}.py`"] = find(name)
        if options.beside and name in ("pg", "hqca"):
            found[f"`{options.beside / name}.py`"] = find(options.beside / f"{name}.py")
    return found | {f"`{name}`": name for name in peers if options.peers}


def rktd_figures(program: Program, seconds: float) -> list[float | str]:
    """The speed at the defaults, the peak memory, and the speeds at width 64, in bf16 and on two threads."""
    measure = partial(speed, program, seconds=seconds)
    figures: list[float | str] = [measure({}), peak_mib(), measure({"hidden_size": 64})]
    if not isinstance(program, Path):
        return [*figures, "", ""]
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    return [*figures, measure({"bf16": True}) if has_bf16 else "not on this CPU", measure({"num_threads": 2})]


def rktd_table(options: Speed) -> None:
    limit, flops = matmul_rate("cpu"), in_own_process(flops_per_step)
    print(f"\nOne thread multiplies matrices at {limit / 1e9:.0f} GFLOP/s.")
    header("program", "steps/s", "of the limit", "peak MiB", "`--hidden-size 64`", "`--bf16`", "`--num-threads 2`")
    for title, program in programs(options, SCRIPTS, ("RecurrentPPO",)).items():
        steps, *others = in_own_process(rktd_figures, program, options.seconds)
        name = program.stem if isinstance(program, Path) else "pg"
        row(title, steps, f"{steps * flops[name] / limit:.0%}", *others)


def gymnasium_figures(program: Program, steps: int) -> list[float | str]:
    figures: list[float | str] = []
    for env, workers in GYMNASIUM.values():
        if "minatar" in env and not find_spec("minatar"):
            figures.append("not installed")
        else:
            amount = math.ceil(steps / 10) if env == SLOW else steps
            figures.append(speed(program, {"env": env, "num_workers": workers}, amount=amount))
    return figures


def gymnasium_table(options: Speed) -> None:
    columns = programs(options, ("pg", "hqca"), ("A2C", "RecurrentPPO"))
    header("task", *columns)
    figures = [in_own_process(gymnasium_figures, program, options.steps) for program in columns.values()]
    for cells in zip(GYMNASIUM, *figures, strict=True):
        row(*cells)


def memory_figures(path: Path, settings: dict[str, Any]) -> tuple[float, float]:
    """The MiB that one update adds to the process, and the MiB of each input and each layer's output, kept once."""
    before = peak_mib()
    module, args, agent, tasks = build(path, **settings)
    steps = our_update(module, args, agent, tasks)()
    floats, sides = math.prod(tasks.obs_shape), np.array(tasks.obs_shape[:2])
    for layer in agent.modules():
        if isinstance(layer, nn.Conv2d):
            sides -= 2
            floats += layer.out_channels * sides.prod()
        elif isinstance(layer, nn.Linear):
            floats += layer.out_features
        elif isinstance(layer, nn.LSTM | nn.LSTMCell):
            floats += 6 * layer.hidden_size  # four gates, the cell and the state
    return peak_mib() - before, 4 * floats * steps / 2**20


def memory_table(options: Speed) -> None:
    header("batch", "script", "MiB used", "MiB needed")
    for batch, settings in LARGE.items():
        for title, path in programs(options, ("pg", "hqca")).items():
            row(batch, title, *in_own_process(memory_figures, path, settings))


def tools_table(options: Speed) -> None:
    header("command", "seconds")
    with tempfile.TemporaryDirectory() as folder:

        def run(title: str, command: str) -> None:
            tool, *flags = command.split()
            variables = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent)}  # for speed:Balanced-v0
            start = time.perf_counter()
            words = [sys.executable, ROOT / tool, *flags]
            subprocess.run(words, cwd=folder, env=variables, capture_output=True, check=True)
            if title:
                row(title, f"{time.perf_counter() - start:.1f}")

        train = "hqca.py --device cpu --total-timesteps 1 --run-dir"
        run("`hqca.py`, through its first update", f"{train} one/rktd")
        first = Path(folder, "one/rktd")
        for seed in range(300):
            copy = shutil.copytree(first, Path(folder, f"many/{seed}"), ignore=shutil.ignore_patterns("*.pt"))
            (copy / "args.json").write_text((first / "args.json").read_text().replace('"seed": 1', f'"seed": {seed}'))
            header_line, line = (first / "metrics.csv").read_text().splitlines()
            lines = (f"{step},{line.partition(',')[2]}" for step in range(1, 251))
            (copy / "metrics.csv").write_text("\n".join([header_line, *lines]))
        sweep = "benchmark/sweep.py --scripts hqca --envs rktd --total-timesteps 1 --out many --seeds"
        run("`sweep.py`, finding its 40 runs finished among 300", " ".join([sweep, *map(str, range(40))]))
        run("`plot.py` on 1 run", "benchmark/plot.py one")
        run("`plot.py` on 300 runs", "benchmark/plot.py many")
        run("`luck.py` on `rktd`", "benchmark/luck.py one/rktd")
        run("", f"{train} cartpole --env speed:Balanced-v0")
        run("`luck.py` on CartPole, with episodes of 500 steps", "benchmark/luck.py cartpole")


def gpu_figures(name: str, settings: dict[str, Any], seconds: float) -> tuple[float, float]:
    steps = speed(find(name), settings | {"device": "cuda"}, seconds=seconds, warm_up=5)  # the fourth is captured
    return steps, torch.cuda.max_memory_allocated() / 2**20


def gpu_table(options: Speed) -> None:
    limit, flops = matmul_rate("cuda"), in_own_process(flops_per_step)
    print(f"\nThe {torch.cuda.get_device_name()} multiplies fp32 matrices at {limit / 1e9:,.0f} GFLOP/s.")
    header("script", "episodes in a batch", "CUDA graph", "steps/s", "of the limit", "peak MiB of tensors")
    cases = [(name, 256, True) for name in SCRIPTS] + [("hqca", 256, False), ("hqca", 1024, True), ("hqca", 4096, True)]
    failures = 0
    for name, num_envs, graph in cases:
        case = f"`{name}.py`", f"{num_envs:,}", "yes" if graph else "no"
        try:
            steps, mib = in_own_process(gpu_figures, name, {"num_envs": num_envs, "cuda_graph": graph}, options.seconds)
            row(*case, steps, f"{steps * flops[name] / limit:.0%}", mib)
        except Exception as error:  # a failed capture or a full GPU must not cost the other figures
            row(*case, f"failed: {error!r:.300}", "", "")
            failures += 1
    if failures:
        sys.exit(f"error: {failures} cases failed")


TABLES = {"rktd": rktd_table, "gymnasium": gymnasium_table, "memory": memory_table, "tools": tools_table}
TABLES |= {"gpu": gpu_table}


def main(options: Speed) -> None:
    tables = ("gpu",) if options.gpu else options.tables
    if not (0 <= options.seconds < math.inf and options.steps >= 1):
        sys.exit("error: --seconds must be finite and at least 0, and --steps at least 1")
    if "gpu" in tables and not torch.cuda.is_available():
        sys.exit("error: the gpu table needs a CUDA device, and torch sees none")
    if options.peers and {"rktd", "gymnasium"} & set(tables) and not find_spec("sb3_contrib"):
        sys.exit('error: the peers are not installed: pip install ".[peers]", or give --no-peers')
    programs(options, SCRIPTS)  # refuses a --beside that has no scripts
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as the scripts do; here torch is imported before them
    print(f"torch {torch.__version__} on {platform.machine()} with {torch.backends.cpu.get_cpu_capability()}.")
    failed = options.gpu and subprocess.call([sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py"], cwd=ROOT)
    for table in tables:
        TABLES[table](options)
    if failed:
        sys.exit("error: a GPU test failed")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    main(tyro.cli(Speed))
