"""Steps a second on Gymnasium tasks beside Stable-Baselines3, and peak memory on long episodes and pictures.

    python benchmark/speed_gymnasium.py

Every program has 16 copies of the task, one thread, pg.py's multiply-adds and one gradient pass, in a process of its
own. Its speed is that of a whole short run, set-up included and padding not counted.
"""

import contextlib
import io
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from folders import read_rows
from gymnasium.envs.classic_control import CartPoleEnv
from programs import script
from sb3_contrib import RecurrentPPO
from speed import in_own_process, peak_bytes
from stable_baselines3 import A2C
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from torch import Tensor, nn

COPIES, WIDTH = 16, 128
SLOW = "speed_gymnasium:Millisecond-v0"
TASKS = ("CartPole-v1", "Acrobot-v1", "FrozenLake-v1", "minatar_ids:MinAtar/Breakout-v1", SLOW)
LARGE = {"10,000 steps": ((4,), 10_000), "500 Atari-sized frames": ((210, 160, 3), 500)}


@dataclass
class Options:
    """Measure speed and memory on Gymnasium tasks."""

    steps: int = 100_000  # in each run; the slow task gets a tenth
    workers: int = 2  # --num-workers on the slow task, where the peers get a process for each copy


class Millisecond(CartPoleEnv):
    """CartPole, if a step took a millisecond of CPU time."""

    def step(self, action: Any) -> Any:
        end = time.thread_time() + 1e-3
        while time.thread_time() < end:
            pass
        return super().step(action)


class Still(gym.Env):
    """Shows one array of bytes until its time limit."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.view = self.observation_space.sample()

    def reset(self, **_: Any) -> Any:
        return self.view, {}

    def step(self, action: Any) -> Any:
        return self.view, float(action), False, False, {}


class Encoder(BaseFeaturesExtractor):
    """pg.py's encoder, for the peers."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space, WIDTH)
        pg = script("pg")
        self.shape = space.shape or (gym.spaces.flatdim(space),)
        self.layers = pg.Agent(self.shape, 1, pg.Args(hidden_size=WIDTH)).encoder

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs.view(-1, *self.shape))


def peer_speed(name: str, env: str, steps: int, workers: int) -> float:
    """A2C has no LSTM, and gets two layers of the same size in its place. Both learn from 128 steps of each copy."""
    torch.set_num_threads(1)
    start = time.perf_counter()
    makers: Any = [partial(gym.make, env)] * COPIES
    tasks = SubprocVecEnv(makers, "fork") if workers > 1 else DummyVecEnv(makers)
    torso = [2 * WIDTH, 2 * WIDTH]
    policy: dict[str, Any] = {"features_extractor_class": Encoder, "activation_fn": nn.ReLU}
    shared: dict[str, Any] = {"env": tasks, "n_steps": 128, "policy_kwargs": policy, "device": "cpu"}
    if name == "A2C":
        policy["net_arch"] = {"pi": [4 * WIDTH, WIDTH, *torso], "vf": []}
        model: Any = A2C("MlpPolicy", **shared)
    else:
        policy["net_arch"] = {"pi": torso, "vf": []}
        policy |= {"lstm_hidden_size": WIDTH, "shared_lstm": True, "enable_critic_lstm": False}
        model = RecurrentPPO("MlpLstmPolicy", batch_size=128 * COPIES, n_epochs=1, **shared)
    model.learn(steps)
    tasks.close()
    return model.num_timesteps / (time.perf_counter() - start)


def our_speed(name: str, env: str, steps: int, workers: int) -> float:
    module = script(name)
    start = time.perf_counter()
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        module.train(module.Args(env=env, total_timesteps=steps, num_workers=workers, device="cpu", run_dir=folder))
        return read_rows(Path(folder))[-1]["global_step"] / (time.perf_counter() - start)


def memory(name: str, shape: tuple[int, ...], steps: int) -> tuple[int, int]:
    """The bytes that two updates add to the process, and those that backpropagation needs.

    It needs each input and each layer's output once: for an LSTM that is four gates, the cell and the state.
    """
    torch.set_num_threads(1)
    module = script(name)
    kwargs = f"shape={shape}", f"max_episode_steps={steps}"
    args = module.Args(env="speed_gymnasium:Still-v0", env_kwargs=kwargs, device="cpu")
    before = peak_bytes()
    agent, tasks = module.build(args, {})
    optimizer = module.make_optimizer(agent, args)
    floats = [steps * COPIES * int(np.prod(tasks.obs_shape))]
    module.update(agent, tasks, optimizer, args)
    for layer in agent.modules():
        if isinstance(layer, nn.LSTMCell):
            layer.register_forward_hook(lambda _, __, state: floats.append(6 * state[0].numel()))
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(lambda _, __, output: floats.append(output.numel()))
    module.update(agent, tasks, optimizer, args)
    return peak_bytes() - before, 4 * sum(floats)


def main(options: Options) -> None:
    programs = {"pg": our_speed, "hqca": our_speed, "A2C": peer_speed, "RecurrentPPO": peer_speed}
    print("| task | processes |", " | ".join(programs), "|\n" + "|---" * 6 + "|")
    for env, workers in [*((env, 1) for env in TASKS), (SLOW, options.workers)]:
        steps = options.steps // 10 if env == SLOW else options.steps
        speeds = (in_own_process(speed, name, env, steps, workers).result() for name, speed in programs.items())
        print(f"| {env.split(':')[-1]} | {workers} |", " | ".join(f"{x:,.0f}" for x in speeds), "|", flush=True)
    print("\n| episodes | script | MiB used | MiB needed |\n" + "|---" * 4 + "|")
    for title, (shape, steps) in LARGE.items():
        for name in ("pg", "hqca"):
            used, needed = in_own_process(memory, name, shape, steps).result()
            print(f"| {title} | {name} | {used / 2**20:,.0f} | {needed / 2**20:,.0f} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
elif __name__ == "speed_gymnasium":  # as a task's module, and not as a process's main one
    gym.register("Millisecond-v0", "speed_gymnasium:Millisecond", max_episode_steps=500)
    gym.register("Still-v0", "speed_gymnasium:Still")
