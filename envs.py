"""The three tasks of "Quantile Credit Assignment" (Section 6, Appendix D), and any other task, as one batch.

    tasks = make("rktd", num_envs=64, device=torch.device("cpu"))
    obs, _ = tasks.reset()
    while not tasks.finished:
        obs, reward, terminated, truncated, info = tasks.step(actions)

Every copy plays one episode and nothing resets itself. Observations are float tensors ready for a network:
[B, height, width, channels] or [B, features]. `info` holds the `score` so far and this step's true reward `noise`;
they are for logs and plots, never for the agent.

Importing this file registers HVKTD-v0, RKTD-v0 and Combinatorial-v0, one-copy NumPy views of the same rules.
"""

import ast
import copy
import importlib
import math
import multiprocessing
import os
import random
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, product
from numbers import Real
from typing import Annotated, Any, ClassVar

import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper
from torch import Tensor, nn

Step = tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]


class TaskError(ValueError):
    """The task cannot be made or played; the message names the cause."""


class Batch:
    """`num_envs` copies of a task, whose inputs and outputs are tensors on `device`.

    A task of your own sets `horizon` and writes `begin`, `advance` and `observe`: see docs/tasks.md.
    """

    budget = 1_000_000  # the default --total-timesteps
    batch_size = 16  # the default --num-envs
    defaults: ClassVar[dict[str, Any]] = {}  # a paper's task's own defaults for other settings
    on_device = True  # whether an episode is tensor operations alone, which a CUDA graph can hold
    horizon: int  # every episode is over by this step
    score: Tensor  # [B], what to report of the episode so far; if a task leaves it unset, its return

    def __init__(self, num_envs: int, device: torch.device, obs_shape: Sequence[int], num_actions: int) -> None:
        self.num_envs = num_envs
        self.device = device
        self.obs_shape = tuple(obs_shape)
        self.num_actions = num_actions
        self.noise = torch.zeros(num_envs, device=device)  # the part of the latest reward that is luck, if it is known
        # Until reset() is given a seed, the tasks draw from torch's default generator, as the agent does. A run then
        # has one random stream to seed and to save, and it is the one that CUDA graphs advance between replays.
        self.generator: torch.Generator | None = None

    def begin(self) -> None:
        """Set up a new episode in every copy."""
        raise NotImplementedError("begin")

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Play step `self.t`, which counts from 1. Return the rewards [B], and which episodes are over [B]."""
        raise NotImplementedError("advance")

    def observe(self) -> Tensor:
        raise NotImplementedError("observe")

    def picture(self) -> np.ndarray | None:
        """The first copy as RGB bytes, for people; None if the task is not drawn."""
        return None

    def reset(self, *, seed: int | None = None) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator = torch.Generator(self.device).manual_seed(seed)
        self.t = 0
        self.finished = False  # whether every episode is over; known on the host without reading a tensor
        self.paid: list[Tensor] = []  # each step's rewards, in the task's own units
        self.begin()
        return self.observe(), {}

    def step(self, actions: Tensor) -> Step:
        if self.finished:
            raise gym.error.ResetNeeded("the episode is over: call reset()")
        self.t += 1
        reward, terminated = self.advance(actions)
        self.paid.append(reward)
        self.finished |= self.t == self.horizon
        truncated = torch.zeros_like(terminated)  # a time limit is the task's end: nothing is bootstrapped past it
        return self.observe(), reward, terminated, truncated, {"score": self.score, "noise": self.noise}

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(self.num_envs, *shape, generator=self.generator, device=self.device)

    def normal(self) -> Tensor:
        return torch.randn(self.num_envs, generator=self.generator, device=self.device)

    def prepare(self, agent: nn.Module) -> None:
        """Refuse now what would fail once the agent trains."""
        self.check_memory(agent, self.horizon)

    def check_memory(self, agent: nn.Module, steps: int) -> int:
        """Refuse episodes of `steps` if autograd cannot hold a batch of them on the CPU. Return how many steps fit."""
        units = sum(weight.numel() for name, weight in agent.named_parameters() if "bias" in name)
        floats = 2 * units + 4 * math.prod(self.obs_shape)  # for one step of one episode; measured, roughly
        filters = sum(layer.out_channels for layer in agent.modules() if isinstance(layer, nn.Conv2d))
        floats += filters * math.prod(self.obs_shape[:2])
        step_bytes = 4 * floats * self.num_envs
        free = psutil.virtual_memory().available if self.device.type == "cpu" else sys.maxsize
        if steps * step_bytes > free:
            raise TaskError(
                f"{self.num_envs:,} episodes of {steps:,} steps need about {steps * step_bytes / 2**30:,.1f} GiB of "
                f"memory, and {free / 2**30:.1f} are free: lower --num-envs or --hidden-size"
            )
        return free // step_bytes

    def describe(self) -> str:
        """What the agent sees."""
        return "×".join(map(str, self.obs_shape)) + " pixels"

    def results(self) -> dict[str, Tensor]:
        """The batch's means, in the task's own units."""
        return {"episodic_return": torch.stack(self.paid).sum(0).mean(), "score": self.score.mean()}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep for the agent's inputs to stay as they are."""
        return {}

    def close(self) -> None:
        pass


# ---------------------------------------------------------------------------------------------------- the paper's tasks

WALL, FLOOR, AGENT, KEY, DOOR, APPLE, SQUARE = range(7)  # tiles; SQUARE + i is query colour i
ANSWER, SHADES = SQUARE + 10, 256  # ANSWER + i is the answer square for the i-th 256th of the noise's range
PALETTE = [
    (25, 25, 25), (204, 204, 204), (228, 148, 109), (159, 81, 44), (134, 206, 235), (140, 178, 0),
    (255, 0, 0), (0, 255, 255), (0, 0, 255), (255, 255, 0), (0, 128, 0),  # the five good colours
    (0, 255, 0), (255, 0, 255), (255, 128, 0), (0, 128, 255), (128, 0, 128),  # the five bad ones
    *((shade, 96, 255 - shade) for shade in range(SHADES)),
]  # fmt: skip


class Grid(Batch):
    """Rooms side by side on one board, four moves (up, down, left, right), and a 5×5 view centred on the agent."""

    batch_size = 256  # these tasks are far noisier than most
    layout: ClassVar[str]  # '#' is wall, two cells thick so that no view leaves its room; all else is floor

    def __init__(self, num_envs: int, device: torch.device, noise_scale: float) -> None:
        super().__init__(num_envs, device, obs_shape=(5, 5, 3), num_actions=4)
        if not 0 <= noise_scale < float("inf"):
            raise TaskError(f"noise_scale must be finite and at least 0, not {noise_scale}")
        rows = self.layout.split()
        self.noise_scale = noise_scale
        self.marks = "".join(rows)
        self.width = len(rows[0])
        self.empty = self.tensor([WALL if mark == "#" else FLOOR for mark in self.marks])
        self.moves = self.tensor([[-self.width], [self.width], [-1], [1]])
        self.view = self.tensor([row * self.width + column for row in range(-2, 3) for column in range(-2, 3)])
        self.colours = self.tensor(PALETTE) / 127.5 - 1

    def cells(self, mark: str) -> Tensor:
        return self.tensor([cell for cell, other in enumerate(self.marks) if other == mark])

    def choose(self, cells: Tensor, count: int = 1) -> Tensor:
        """`count` different cells for each copy, [B, count]."""
        return cells[self.uniform(len(cells)).topk(count).indices]

    def begin(self) -> None:
        self.board = self.empty.repeat(self.num_envs, 1)  # [B, cells]
        self.position = self.board.new_zeros(self.num_envs, 1)  # [B, 1], a cell
        self.score = torch.zeros(self.num_envs, device=self.device)

    def ahead(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The cell that each action leads to, [B, 1], and the tile on it, [B]."""
        cell = self.position + self.moves.index_select(0, actions)
        return cell, self.board.gather(1, cell).squeeze(1)

    def enter(self, cell: Tensor, blocked: Tensor) -> None:
        self.position = torch.where(blocked.unsqueeze(1), self.position, cell)
        self.board.scatter_(1, self.position, FLOOR)  # what lay there is picked up

    def clock(self) -> Tensor:
        return torch.full((self.num_envs,), self.t == self.horizon, device=self.device)

    def observe(self) -> Tensor:
        tiles = self.board.gather(1, self.position + self.view)
        tiles[:, 12].fill_(AGENT)
        return self.colours.index_select(0, tiles.view(-1)).view(-1, 5, 5, 3)

    def picture(self) -> np.ndarray:
        tiles = self.board[0].scatter(0, self.position[0], AGENT).view(-1, self.width)
        return np.array(PALETTE, np.uint8)[tiles.cpu().numpy()].repeat(16, 0).repeat(16, 1)


class KeyToDoor(Grid):
    """A key that pays nothing, a room of noisy rewards, then a door that pays 1 to whoever took the key."""

    layout = """
        #########################
        #########################
        ##kkkkk##.a.a.a.a.#######
        ##kkkkk##a.a.a.a.a##.d.##
        ###...###.a.a.a.a.##...##
        ##11111##a.a.a.a.a##.3.##
        ##11111##.a.a2a.a.#######
        #########################
        #########################
    """  # where the key, apples and door may lie, and where each phase starts

    def __init__(
        self, num_envs: int, device: torch.device, noise_scale: float = 1, phases: Sequence[int] = (15, 30, 15)
    ) -> None:
        super().__init__(num_envs, device, noise_scale)
        if np.shape(phases) != (3,) or not all(isinstance(steps, int) and steps > 0 for steps in phases):
            raise TaskError(f"phases must be three positive whole numbers, such as 15,30,15, not {phases}")
        self.key_end, self.distractor_end, self.horizon = accumulate(phases)
        self.key_cells, self.apple_cells, self.start_cells = map(self.cells, "ka1")
        self.empty[self.cells("d")] = DOOR

    def begin(self) -> None:
        super().begin()
        self.board.scatter_(1, self.choose(self.key_cells), KEY)
        self.position = self.choose(self.start_cells)
        self.has_key = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        cell, tile = self.ahead(actions)
        blocked = tile == WALL
        reward = self.noise = torch.zeros_like(self.score)
        if self.t <= self.key_end:  # all copies share the clock, so the phase is a Python branch
            self.has_key |= tile == KEY
        elif self.t <= self.distractor_end:
            reward, self.noise = self.distract(tile)
        else:
            at_door = tile == DOOR
            blocked |= at_door & ~self.has_key
            reward = (at_door & self.has_key).float()  # entering removes the door, so it pays once
            self.score = self.score + reward
        self.enter(cell, blocked)
        if self.t in (self.key_end, self.distractor_end):
            self.position.fill_(self.marks.index("2" if self.t == self.key_end else "3"))
        return reward + self.noise, self.clock()

    def distract(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """The mean reward and its noise for a step onto `tile` in the second room."""
        raise NotImplementedError


class HighVarianceKeyToDoor(KeyToDoor):
    """Section 6.1: ten apples, each of which pays −8 or +8.2. With `cca_apples`, one coin makes all pay 1 or 10."""

    budget = 300_000_000

    def __init__(self, *args: Any, cca_apples: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(cca_apples, bool):
            raise TaskError(f"cca_apples must be true or false, not {cca_apples!r}")
        self.cca_apples = cca_apples

    def begin(self) -> None:
        super().begin()
        self.board.scatter_(1, self.choose(self.apple_cells, 10), APPLE)
        if self.cca_apples:
            self.coin = self.uniform()

    def distract(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        eaten = tile == APPLE
        mean, spread, coin = (5.5, 4.5, self.coin) if self.cca_apples else (0.1, 8.1, self.uniform())
        spread *= self.noise_scale
        return mean * eaten, torch.where(coin < 0.5, -spread, spread) * eaten


class RandomKeyToDoor(KeyToDoor):
    """Section 6.2: N(0, 1) on every step in the second room, whatever the agent does."""

    budget = 150_000_000

    def distract(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(self.score), self.noise_scale * self.normal()


class Combinatorial(Grid):
    """Section 6.3: pick the good one of two colours for 0.5 + r + U[0, 5], then be shown that draw as a colour."""

    budget = 100_000_000
    # Not the paper's: at its γ and entropy cost a policy settles on one turn, whatever the colours.
    defaults: ClassVar = {"gamma": 0.9, "explore_coef": 0.45, "explore_steps": 2e7}
    horizon = 130
    layout = """
        ############
        ############
        ##s...s#####
        ####.####a##
        ####.####.##
        ####.####.##
        ####.####.##
        ####.####.##
        ####.####.##
        ####1####2##
        ############
        ############
    """

    def __init__(self, num_envs: int, device: torch.device, noise_scale: float = 1) -> None:
        super().__init__(num_envs, device, noise_scale)
        self.square_cells = self.cells("s").expand(num_envs, 2)
        self.answer_cell = self.marks.index("a")
        # Every (left, right) pair of one good and one bad colour.
        pairs = [(SQUARE + good, SQUARE + bad) for good in range(5) for bad in range(5, 10)]
        self.queries = self.tensor(pairs + [pair[::-1] for pair in pairs])

    def begin(self) -> None:
        super().begin()
        self.next_query(torch.ones(self.num_envs, 1, dtype=torch.bool, device=self.device))

    def next_query(self, due: Tensor) -> None:
        query = self.queries.index_select(0, (self.uniform() * len(self.queries)).long())
        self.board.scatter_(1, self.square_cells, torch.where(due, query, self.board.gather(1, self.square_cells)))
        self.position.masked_fill_(due, self.marks.index("1"))

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        cell, tile = self.ahead(actions)
        self.enter(cell, tile == WALL)
        answered = tile >= ANSWER
        picked = (tile >= SQUARE) & ~answered
        good = picked & (tile < SQUARE + 5)
        self.score = self.score + good
        draw = self.uniform()
        answer = self.board[:, self.answer_cell]
        answer.copy_(torch.where(picked, ANSWER + (draw * SHADES).long(), answer))
        self.position.masked_fill_(picked.unsqueeze(1), self.marks.index("2"))
        self.next_query(answered.unsqueeze(1))
        self.noise = 5 * self.noise_scale * (draw - 0.5) * picked
        return (0.5 + 2.5) * picked + good + self.noise, self.clock()


TASKS: dict[str, type[Grid]] = {"hvktd": HighVarianceKeyToDoor, "rktd": RandomKeyToDoor, "combinatorial": Combinatorial}
IDS = {"HVKTD-v0": "hvktd", "RKTD-v0": "rktd", "Combinatorial-v0": "combinatorial"}  # their names in Gymnasium


class NumpyView(gym.Env):
    """One copy of a paper's task as an ordinary Gymnasium environment, with RGB bytes for observations."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None, noise_scale: float = 1, **kwargs: Any) -> None:
        self.batch = TASKS[task](1, torch.device("cpu"), noise_scale, **kwargs)
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 255, (5, 5, 3), np.uint8)
        self.action_space = spaces.Discrete(4)

    @staticmethod
    def rgb(obs: Tensor) -> np.ndarray:
        return np.rint((obs.numpy()[0] + 1) * 127.5).astype(np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.rgb(self.batch.reset(seed=int(self.np_random.integers(2**32)))[0]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        obs, reward, terminated, _, info = self.batch.step(torch.tensor([int(action)]))
        return self.rgb(obs), float(reward), bool(terminated), False, {key: float(info[key]) for key in info}

    def render(self) -> Any:
        return self.batch.picture() if self.render_mode else None


for env_id, task_name in IDS.items():
    gym.register(env_id, f"{__name__}:NumpyView", kwargs={"task": task_name})


# --------------------------------------------------------------------------------------------------- any Gymnasium task

MAX_STEPS = 10_000  # an episode of a task that declares no time limit is cut here
MAX_INPUTS, MAX_ACTIONS = 2**18, 2**16
Outcome = tuple[np.ndarray, float, bool, dict[str, Any]]  # of one copy's step: observation, reward, over, info


@contextmanager
def blamed(env: str) -> Iterator[None]:
    """Run a user's code, and turn whatever it raises into a TaskError that says where."""
    try:
        with torch.autocast("cpu", enabled=False):  # --bf16 is for the agent, not for a task's own arithmetic
            yield
    except TaskError:
        raise
    except (gym.error.UnregisteredEnv, ImportError) as error:
        raise TaskError(f"unknown task {env!r} (use {', '.join(TASKS)} or a Gymnasium id): {error}") from error
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise TaskError(f"cannot play {env!r}: {error!r}, at {place.filename}:{place.lineno}") from error


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Lend a task torch's global generators, so that what it draws or seeds there leaves the run's stream alone."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        yield


def seed_globals(seed: int) -> None:
    """For a task that draws from NumPy's or Python's global generator, and not from its own `np_random`."""
    np.random.seed(seed)
    random.seed(seed)


def is_numeric(space: gym.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(is_numeric, space.values()))
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        return all(map(is_numeric, space.spaces))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def visible_part(space: gym.Space) -> gym.Space:
    """The observation space without a Dict's entries that are not numbers, such as MiniGrid's mission."""
    if isinstance(space, spaces.Dict) and not is_numeric(space) and any(map(is_numeric, space.values())):
        hidden = [key for key in space if not is_numeric(space[key])]
        warnings.warn(f"the agent does not see {', '.join(hidden)}: not numbers", stacklevel=1)
        space = spaces.Dict({key: space[key] for key in space if key not in hidden})
    if not is_numeric(space):
        raise TaskError(f"observations must be numbers of a fixed shape, not {space}")
    return space


def action_list(space: gym.Space) -> list[Any]:
    """Every action of a discrete space."""

    def combinations(choices: list[Any]) -> Any:
        if math.prod(map(len, choices)) > MAX_ACTIONS:
            raise TaskError(f"there may be at most {MAX_ACTIONS:,} actions, and {space} has more")
        return product(*choices)

    if isinstance(space, spaces.Discrete):
        return [action for (action,) in combinations([range(space.start, space.start + space.n)])]
    if isinstance(space, spaces.Tuple):
        return list(combinations([action_list(part) for part in space]))
    if isinstance(space, spaces.Dict):
        return [dict(zip(space, parts, strict=True)) for parts in action_list(spaces.Tuple(space.values()))]
    if isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape, np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        space = spaces.Box(space.start, space.start + space.nvec - 1, dtype=space.dtype.type)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer) and space.is_bounded():
        ranges = [range(low, int(high) + 1) for low, high in zip(space.low.flat, space.high.flat, strict=True)]
        return [np.array(parts, space.dtype).reshape(space.shape) for parts in combinations(ranges)]
    raise TaskError(f"actions must be discrete (not continuous); these are {space}")


class Hosted(Batch):
    """Copies of a Gymnasium task, stepped on the host. A copy whose episode is over is left alone.

    The task may report a score other than its return as `info["score"]`, and its reward's noise as `info["noise"]`.
    """

    on_device = False

    def __init__(self, env_id: str | EnvSpec, num_envs: int, device: torch.device, kwargs: dict[str, Any]) -> None:
        self.new_copy = lambda: gym.make(env_id, disable_env_checker=True, **kwargs)
        self.copies: list[Any] = [self.new_copy()]  # the rest are made once they are known to fit in memory
        first = self.copies[0]
        self.space: Any = visible_part(first.observation_space)
        self.actions = action_list(first.action_space)
        self.horizon = first.spec.max_episode_steps or MAX_STEPS
        axes = len(self.space.shape) if isinstance(self.space, spaces.Box) else 0
        self.flat = not (axes == 3 or (axes == 2 and self.space.dtype == np.uint8))
        shape: Any = (spaces.flatdim(self.space),) if self.flat else self.space.shape
        if self.flat and shape[0] > MAX_INPUTS:
            raise TaskError(
                f"an observation may be at most {MAX_INPUTS:,} numbers, and {self.space} makes {shape[0]:,}"
            )
        super().__init__(num_envs, device, shape, len(self.actions))
        self.masks_actions = False
        self.first_length, self.brightest = self.first_episode()

    def as_array(self, obs: Any) -> np.ndarray:
        """One observation as numbers: planes as they are, and anything else flattened, with discrete parts one-hot."""
        array = np.asarray(spaces.flatten(self.space, obs) if self.flat else obs)
        if array.shape != self.obs_shape:
            raise TaskError(f"the task gave an observation of shape {np.shape(obs)}, which is not in {self.space}")
        return array

    def reset_copy(self, i: int, seed: int) -> np.ndarray:
        result = self.copies[i].reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TaskError("the task's reset() must return (observation, info), as Gymnasium's API has it")
        self.masks_actions |= "action_mask" in result[1]
        return self.as_array(result[0])

    def step_copy(self, i: int, action: int) -> Outcome:
        try:
            result = self.copies[i].step(copy.deepcopy(self.actions[action]))  # a task may edit what it is handed
        except Exception as error:
            if self.masks_actions:
                raise TaskError(f"step() raised {error!r}; these agents ignore the task's action_mask") from error
            raise
        if len(result) != 5:
            raise TaskError("the task's step() must return (observation, reward, terminated, truncated, info)")
        obs, reward, terminated, truncated, info = result
        if np.size(reward) != 1:
            raise TaskError(f"a reward must be one number, not {reward!r}")
        return self.as_array(obs), np.asarray(reward, float).item(), bool(terminated or truncated), info

    def first_episode(self) -> tuple[int, float]:
        """The length of one random episode, and the largest value in its observations."""
        actions = np.random.default_rng(0)
        brightest = self.reset_copy(0, seed=0).max()
        length, over = 0, False
        while not over and length < self.horizon:
            obs, _, over, _ = self.step_copy(0, int(actions.integers(self.num_actions)))
            brightest = max(brightest, obs.max())
            length += 1
        return length, brightest

    def opening(self, seed: int, action: int, disturbed: bool) -> tuple[bytes, float, bool]:
        """The first copy's first step, with its luck held fixed; if `disturbed`, the second copy plays in between."""
        seed_globals(seed)
        self.reset_copy(0, seed)
        if disturbed:
            seed_globals(100)
            self.reset_copy(1, 100)
            self.step_copy(1, action)
        seed_globals(0)
        torch.default_generator.manual_seed(0)
        self.copies[0].np_random = np.random.default_rng(0)
        self.copies[0].observation_space.seed(0)
        obs, reward, over, _ = self.step_copy(0, action)
        return obs.tobytes(), reward, over

    def shares_simulator(self, action: int) -> bool:
        """Whether playing another copy changes the first, and leaves nothing of that one's own start."""
        disturbed = self.opening(0, action, True)
        if any(self.opening(seed, action, True) != disturbed for seed in range(1, 8)):
            return False
        for seed in range(8):
            alone = self.opening(seed, action, False)
            if alone != disturbed:  # a task that ignores its seed differs by chance, and does not repeat the difference
                pairs = ((self.opening(seed, action, False), self.opening(seed, action, True)) for _ in range(10))
                return all(pair == (alone, disturbed) for pair in pairs)
        return False

    def add_copies(self) -> None:
        with own_randomness(0, self.device):
            self.copies += [self.new_copy() for _ in range(self.num_envs - 1)]
            if any(map(self.shares_simulator, {0, self.num_actions - 1})):
                raise TaskError("the task's copies share one simulator: give each its own, or use --num-envs 1")

    def reset_copies(self, seed: int, seeds: list[int]) -> np.ndarray:
        """Start each copy from its own seed, and the global generators from `seed`. Return the observations."""
        if len(self.copies) < self.num_envs:
            self.add_copies()
        with own_randomness(seed, self.device):
            seed_globals(seed)
            return np.array([self.reset_copy(i, own_seed).copy() for i, own_seed in enumerate(seeds)])

    def step_copies(self, seed: int, actions: dict[int, int]) -> dict[int, Outcome]:
        """Step the copies that `actions` names."""
        outcomes: dict[int, Any] = {}
        with own_randomness(seed, self.device):
            for i, action in actions.items():
                obs, reward, over, info = self.step_copy(i, action)
                told = {key: info[key] for key in ("score", "noise") if key in info and isinstance(info[key], Real)}
                outcomes[i] = obs.copy(), reward, over, told  # copies may share the array that they return
        return outcomes

    def begin(self) -> None:
        # Each episode's seed comes from the run's one stream, so no copy replays another run's, and resuming is exact.
        draws = torch.randint(2**31, (self.num_envs + 1,), generator=self.generator, device=self.device)
        self.seed, *seeds = draws.tolist()
        self.views = self.reset_copies(self.seed, seeds).astype(np.float64 if self.flat else np.float32)
        self.over = np.zeros(self.num_envs, bool)
        self.scores = np.zeros(self.num_envs, np.float32)
        self.score = self.tensor(self.scores)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.copy()).to(self.device)  # several times quicker than torch.tensor

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        playing = {i: action for i, action in enumerate(actions.tolist()) if not self.over[i]}
        rewards, noises = np.zeros((2, self.num_envs), np.float32)
        for i, outcome in self.step_copies(self.seed + self.t, playing).items():
            self.views[i], rewards[i], self.over[i], told = outcome
            self.scores[i] = told.get("score", self.scores[i] + rewards[i])
            noises[i] = told.get("noise", 0)
        if not np.isfinite(rewards).all():
            raise TaskError(f"the task gave a NaN or infinite reward on step {self.t}")
        self.finished = bool(self.over.all())
        if self.t == self.horizon and not self.finished:
            cause = "for want of memory, or of a time limit (--env-kwargs max_episode_steps=N)"
            warnings.warn(f"episodes are cut at {self.t:,} steps, {cause}", stacklevel=1)
        self.score = self.tensor(self.scores)
        self.noise = self.tensor(noises)
        return self.tensor(rewards), self.tensor(self.over)

    def observe(self) -> Tensor:
        if not np.isfinite(self.views).all():
            raise TaskError(f"the task gave a NaN or infinite observation on step {self.t}")
        return torch.from_numpy(self.views).to(self.device)

    def picture(self) -> np.ndarray | None:
        return np.asarray(self.copies[0].render()) if self.copies[0].render_mode == "rgb_array" else None

    def close(self) -> None:
        for env in self.copies:
            env.close()


def work(pipe: Any, new_task: Callable[[], Hosted], env: str) -> None:
    """A worker process: answer (method, arguments) with what its own copies make of them, until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run, which then closes the pipe
    torch.set_num_threads(1)
    task = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                with blamed(env):
                    task = task or new_task()
                    answer = getattr(task, method)(*arguments)
            except TaskError as error:
                answer = error
            pipe.send(answer)
    if task:
        task.close()


class Distributed(Hosted):
    """The same, for a slow task. Of W worker processes, worker w holds copies w, w + W, w + 2W, and so on."""

    def __init__(self, env_id: str, num_envs: int, device: torch.device, kwargs: dict[str, Any], workers: int) -> None:
        super().__init__(env_id, num_envs, device, kwargs)
        spec = gym.spec(self.copies[0].spec.id)  # sent whole, since a notebook's task cannot be imported
        context = multiprocessing.get_context("spawn")
        self.pipes = []
        self.workers = []
        for w in range(workers):
            new_task = partial(Hosted, spec, len(range(w, num_envs, workers)), torch.device("cpu"), kwargs)
            pipe, their_end = context.Pipe()
            self.pipes.append(pipe)
            self.workers.append(context.Process(target=work, args=(their_end, CloudpickleWrapper(new_task), env_id)))
            self.workers[-1].daemon = True
            self.workers[-1].start()
            their_end.close()

    def ask(self, method: str, seed: int, shares: list[Any]) -> list[Any]:
        """Every worker's answer for its share. Their seeds lie far apart, so that none repeats another's draws."""
        try:
            for w, (pipe, share) in enumerate(zip(self.pipes, shares, strict=True)):
                pipe.send((method, (seed + w * 2**31 // len(shares), share)))
            answers = [pipe.recv() for pipe in self.pipes]
        except (EOFError, ConnectionError):
            raise TaskError("a worker process died: try the task with --num-workers 1") from None
        for answer in answers:
            if isinstance(answer, TaskError):
                raise answer
        return answers

    def reset_copies(self, seed: int, seeds: list[int]) -> np.ndarray:
        W = len(self.pipes)
        answers = self.ask("reset_copies", seed, [seeds[w::W] for w in range(W)])
        return np.array([answers[i % W][i // W] for i in range(self.num_envs)])

    def step_copies(self, seed: int, actions: dict[int, int]) -> dict[int, Outcome]:
        W = len(self.pipes)
        answers = self.ask("step_copies", seed, [{i // W: actions[i] for i in actions if i % W == w} for w in range(W)])
        return {i: answers[i % W][i // W] for i in actions}

    def close(self) -> None:
        for pipe in self.pipes:
            pipe.close()
        for worker in self.workers:
            worker.join(5)  # time to close its copies, unless one hangs
            worker.kill()
        super().close()


# ---------------------------------------------------------------------------- a user's task, in units that suit Table 1

RETURN_SIZE = 2.0  # rewards are scaled until returns are typically of this size
MIN_SIDE, MAX_SIDE = 5, 21  # planes are padded up to what two 3×3 convolutions need; a picture is averaged down
LONG_EPISODE = 2_000  # if this many steps fit in memory, an episode that outgrows it is cut; if not, the run stops


class Moments:
    """Running mean and variance. Gymnasium's are NumPy's; these leave out padding, and a CUDA graph can hold them."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.state = torch.zeros(3, size, dtype=torch.float64, device=device)

    @property
    def mean(self) -> Tensor:
        return self.state[1]

    @property
    def variance(self) -> Tensor:
        return self.state[2]

    def update(self, values: Tensor, counted: Tensor) -> None:
        """Take in `values` [..., size] where `counted`, whose shape is that of their leading axes."""
        count, mean, variance = self.state
        values = values.reshape(counted.numel(), -1, len(mean))
        counted = counted.reshape(-1, 1, 1)
        total = count + counted.sum() * values.shape[1]
        shift = (values - mean).where(counted, 0).sum((0, 1)) / total.clamp(min=1)
        squares = (values - (mean + shift)).where(counted, 0).square().sum((0, 1))
        variance = (count * (variance + shift.square()) + squares) / total.clamp(min=1)
        self.state.copy_(torch.stack([total, mean + shift, variance]))


def divided(values: Tensor, size: Tensor) -> Tensor:
    """In units of `size`. Where that is 0 nothing has varied yet, and only a first change's sign means anything."""
    return torch.where(size > 0, values / size, values.sign())


class Normalized(Batch):
    """A user's task, with observations and rewards scaled by running statistics, which move between batches.

    It also adds N(0, reward_noise²) to each reward, and keeps an episode that is over from paying or starting again.
    """

    def __init__(
        self,
        env: str,
        task: Batch,
        gamma: float,
        reward_noise: float,
        reward_scale: float | None,
        saved: dict[str, Any],
    ) -> None:
        self.env = env
        self.task = task
        self.gamma = gamma
        self.reward_noise = reward_noise
        self.reward_scale = reward_scale
        self.horizon = task.horizon
        self.on_device = task.on_device
        self.budget = task.budget
        self.learning = saved.get("learning", True)  # whether the statistics move; turn off to evaluate
        self.room = sys.maxsize  # the steps that fit in memory
        layout: tuple[int | None, tuple[int, ...]] = saved.get("layout") or self.layout()
        self.channel_axis, self.sides = layout
        if self.channel_axis is None:
            shape = [math.prod(task.obs_shape)]
        else:
            shape = [*(max(side, MIN_SIDE) for side in self.sides), (*task.obs_shape, 1)[self.channel_axis]]
        if math.prod(shape) > MAX_INPUTS:
            raise TaskError(f"an observation may be at most {MAX_INPUTS:,} numbers, or a picture in bytes")
        super().__init__(task.num_envs, task.device, shape, task.num_actions)
        # "reward" is of all but an episode's last, and "return" is of the centred returns' squares.
        self.moments = {name: Moments(1, self.device) for name in ("length", "reward", "last reward", "return")}
        self.moments["observation"] = Moments(self.obs_shape[-1], self.device)
        for name, state in saved.get("moments", {}).items():
            self.moments[name].state = state.to(self.device, copy=True)

    def layout(self) -> tuple[int | None, tuple[int, ...]]:
        """The axis of the task's channels, and the height and width to show; (None, ()) for plain numbers."""
        shape = self.task.obs_shape
        if len(shape) == 2 and isinstance(self.task, Hosted):
            shape += (1,)  # grey
        if len(shape) != 3:
            return None, ()
        channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
        channels, *sides = shape if channels_first else (shape[2], *shape[:2])
        # Only a picture is resized: large, bright bytes in a few channels. A board or a table keeps every value.
        bright = isinstance(self.task, Hosted) and self.task.space.dtype == np.uint8 and self.task.brightest > 63
        if bright and min(sides) > 32 and channels <= 4:
            sides = [MAX_SIDE, MAX_SIDE]
        return 0 if channels_first else 2, tuple(sides)

    def describe(self) -> str:
        if self.channel_axis is None:
            return f"a vector of {self.obs_shape[0]}"
        resized = math.prod(self.sides) * self.obs_shape[2] < math.prod(self.task.obs_shape)
        how = f"averaged down from {'×'.join(map(str, self.task.obs_shape))}" if resized else "every value kept"
        return f"{self.obs_shape[2]} planes of {self.sides[0]}×{self.sides[1]}, {how}"

    def arranged(self, obs: Tensor) -> Tensor:
        """A copy of the task's observations as [B, features] or [B, height, width, channels]."""
        if self.channel_axis is None:
            return obs.reshape(self.num_envs, -1).to(torch.float64, copy=True)
        planes = (obs.unsqueeze(3) if obs.ndim == 3 else obs).movedim(1 + self.channel_axis, 1)
        if planes.shape[2:] != self.sides:
            planes = F.adaptive_avg_pool2d(planes.float(), list(self.sides))  # type: ignore[arg-type]
        return planes.movedim(1, 3).to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def observe(self) -> Tensor:
        with blamed(self.env):
            obs = self.task.observe()
        if not torch.is_tensor(obs) or obs.shape != (self.num_envs, *self.task.obs_shape):
            raise TaskError(f"observe() must give a tensor of shape {[self.num_envs, *self.task.obs_shape]}")
        self.seen.append(self.arranged(obs))
        scaled = divided(self.seen[-1] - self.obs_mean, self.obs_unit).float()
        # A rare value lies many deviations out, so both kinds are tamed.
        if self.channel_axis is None:
            return scaled.sign() * scaled.abs().log1p()
        margins = (0, 0, 0, self.obs_shape[1] - self.sides[1], 0, self.obs_shape[0] - self.sides[0])
        return F.pad(scaled.clamp(-10, 10), margins)

    def begin(self) -> None:
        self.task.generator = self.generator
        self.task.t = 0
        self.task.finished = False
        with blamed(self.env):
            self.task.begin()
        self.score = torch.zeros(self.num_envs, device=self.device)
        self.overs = [self.score.bool()]  # which episodes were over before each step
        self.seen: list[Tensor] = []
        self.obs_mean = self.moments["observation"].mean
        self.obs_unit = self.moments["observation"].variance.sqrt()
        self.reward_offsets = self.offsets()
        # √(E Z⁴ / E Z²), the size of the returns that are not 0. Plain √(E Z²) would inflate a rare reward.
        squares = self.moments["return"]
        self.reward_unit = (squares.mean + divided(squares.variance, squares.mean)).sqrt() / RETURN_SIZE

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        if self.t > self.room:
            raise TaskError(f"{self.num_envs:,} episodes outgrew the memory at step {self.t:,}: lower --num-envs")
        self.task.t = self.t
        with blamed(self.env):
            reward, over = self.task.advance(actions.clone())
            if not all(torch.is_tensor(part) and part.shape == actions.shape for part in (reward, over)):
                raise TaskError(f"advance() must give two tensors of shape [{self.num_envs}]")
        self.finished = self.task.finished
        playing = ~self.overs[-1]
        self.overs.append(self.overs[-1] | over.bool() | (self.t == self.horizon))
        reward = reward.float().where(playing, 0)
        self.score = getattr(self.task, "score", self.score + reward).float().where(playing, self.score)
        added = self.reward_noise * self.normal() * playing if self.reward_noise else 0
        self.noise = self.task.noise * playing + added
        return reward + added, self.overs[-1]

    def step(self, actions: Tensor) -> Step:
        obs, reward, over, truncated, info = super().step(actions)
        if self.reward_scale is None:
            centred = reward - torch.where(over, *self.reward_offsets)
            reward = divided(centred, self.reward_unit).float().masked_fill(self.overs[-2], 0)
            info["noise"] = divided(self.noise, self.reward_unit).float()
        else:
            reward = self.reward_scale * reward
            info["noise"] = self.reward_scale * self.noise
        if self.finished and self.learning:
            self.learn()
        return obs, reward, over, truncated, info

    def offsets(self) -> tuple[Tensor, Tensor]:
        """What to take off an episode's last reward, and off its others, without changing which policy is best.

        The mean last reward is taken off every return, as a constant potential. The mean of the other rewards goes
        only while all episodes have had one length: otherwise it is the task's wish for long or short ones.
        """
        potential = self.moments["last reward"].mean
        one_length = self.moments["length"].variance == 0
        return potential, torch.where(one_length, self.moments["reward"].mean, (1 - self.gamma) * potential)

    def learn(self) -> None:
        """Take the finished batch into the statistics."""
        rewards = torch.stack(self.paid)
        overs = torch.stack(self.overs)
        playing, last = ~overs[:-1], overs[1:] & ~overs[:-1]
        self.moments["observation"].update(torch.stack(self.seen), torch.cat([playing[:1], playing]))
        had_one_length = self.moments["length"].variance == 0
        self.moments["length"].update(playing.sum(0), playing[0])
        self.moments["reward"].update(rewards, playing & ~last)
        self.moments["last reward"].update(rewards, last)
        # The first episode of another length changes the offsets, and earlier returns then say nothing of the size.
        self.moments["return"].state *= had_one_length == (self.moments["length"].variance == 0)
        returns = (rewards - torch.where(last, *self.offsets())) * playing
        for t in reversed(range(len(returns) - 1)):
            returns[t].add_(returns[t + 1], alpha=self.gamma)
        self.moments["return"].update(returns.square(), playing)

    def prepare(self, agent: nn.Module) -> None:
        """Check the memory, and play one random batch, which starts the statistics and finds a faulty task early."""
        self.room = self.check_memory(agent, getattr(self.task, "first_length", self.horizon))
        if self.room >= LONG_EPISODE:
            self.horizon = self.task.horizon = min(self.horizon, self.room)
        if self.learning and not self.moments["length"].state.any():
            self.reset()
            while not self.finished:
                self.step((self.uniform() * self.num_actions).long())
        for name, moments in self.moments.items():
            if not moments.state.isfinite().all():
                raise TaskError(f"the task gave a NaN or infinite {name}")

    def state_dict(self) -> dict[str, Any]:
        moments = {name: moments.state for name, moments in self.moments.items()}
        return {"layout": (self.channel_axis, self.sides), "learning": self.learning, "moments": moments}

    def picture(self) -> np.ndarray | None:
        return self.task.picture()

    def close(self) -> None:
        self.task.close()


# --------------------------------------------------------------------------------------------------- a task by its name


def parse_kwargs(pairs: Sequence[str]) -> dict[str, Any]:
    """{"a": 1, "b": False, "c": "8x8"} from ["a=1", "b=false", "c=8x8"]."""
    kwargs = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not key.isidentifier():
            raise TaskError(f"--env-kwargs takes name=value, not {pair!r}")
        try:
            kwargs[key] = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
        except (ValueError, SyntaxError):
            kwargs[key] = text
    return kwargs


def merge_kwargs(groups: Sequence[str | Sequence[str]]) -> tuple[str, ...]:
    """One name=value for each name, the last given, from pairs and from the groups that repeated flags make."""
    pairs = [pair for group in groups for pair in ([group] if isinstance(group, str) else group)]
    return tuple(sorted({pair.partition("=")[0].strip(): pair for pair in pairs}.values()))


Kwargs = Annotated[tuple[str | tuple[str, ...], ...], tyro.conf.UseAppendAction]  # --env-kwargs may be repeated


def spelling(env: str) -> str:
    """The short name of a paper's task, or any other name as it is."""
    return IDS.get(env, env)


def find_device(name: str | torch.device) -> torch.device:
    """The device of that name; auto is CUDA when there is one. A CUDA device becomes torch's current one."""
    gpus = ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))] if torch.cuda.is_available() else []
    names = [*gpus, "cpu"]
    if isinstance(name, str) and name not in ("auto", *names):
        raise TaskError(f"no device {name!r} here; there is {', '.join(names)}")
    device = torch.device(names[0] if name == "auto" else name)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    return device


def task_class(env: str) -> type[Batch]:
    """The class behind a paper's task or my_module:MyBatch; for a Gymnasium id, Hosted."""
    module, _, name = env.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for my_module
    with blamed(env), own_randomness(0, torch.device("cpu")):
        found = getattr(importlib.import_module(module), name, None) if module else TASKS.get(IDS.get(env, env))
    # Not issubclass: the tools may load a copy of this file beside the one that my_module imported.
    return found if isinstance(found, type) and hasattr(found, "advance") else Hosted


def defaults(env: str) -> dict[str, Any]:
    """The task's own value for each setting that a script leaves as None."""
    task = task_class(env)
    sizes = {"num_envs": task.batch_size, "total_timesteps": task.budget}
    return sizes | {"gamma": 0.9999, "explore_coef": 0.0, "explore_steps": 1e7} | task.defaults


def make(
    env: str,
    num_envs: int | None,
    device: str | torch.device,
    noise_scale: float = 1,
    reward_noise: float = 0,
    reward_scale: float | None = None,
    env_kwargs: Sequence[str | Sequence[str]] = (),
    gamma: float = 1,
    saved: dict[str, Any] | None = None,
    num_workers: int = 1,
) -> Batch:
    """A paper's task by its name, a Gymnasium task by its id, or my_module:MyBatch; arguments are name=value.

    `saved` is the `state_dict()` of the batch that an agent was trained on.
    """
    device = find_device(device)
    kind: Any = task_class(env)
    kwargs = parse_kwargs(merge_kwargs(env_kwargs))
    num_envs = num_envs or kind.batch_size
    papers = kind in TASKS.values()
    if papers and (reward_noise or reward_scale not in (None, 1)):
        raise TaskError(f"--reward-noise and --reward-scale are for your own tasks; {env} takes --noise-scale")
    if not papers and noise_scale != 1:
        raise TaskError(f"--noise-scale is for {', '.join(TASKS)}; {env} takes --reward-noise")
    if kind is not Hosted and num_workers > 1:
        raise TaskError(f"--num-workers is for Gymnasium tasks; {env} takes --num-threads")
    with blamed(env):
        if papers:
            return kind(num_envs, device, **{"noise_scale": noise_scale} | kwargs)
        seed = torch.initial_seed() % 2**32
        with own_randomness(seed, device):
            seed_globals(seed)
            if kind is not Hosted:
                task = kind(num_envs, device, **kwargs)
            elif min(num_workers, num_envs) == 1:
                task = Hosted(env, num_envs, device, kwargs)
            else:
                task = Distributed(env, num_envs, device, kwargs, min(num_workers, num_envs))
        tasks = Normalized(env, task, gamma, reward_noise, reward_scale, saved or {})
    tasks.prepare(nn.Identity())
    return tasks


def sources(env: str) -> list[str]:
    """The files that define a task: this one, and my_module for my_module:MyTask."""
    task_class(env)  # imports my_module
    module = env.rpartition(":")[0]
    file = getattr(sys.modules.get(module), "__file__", None)  # a notebook has none
    return [__file__, file] if file else [__file__]
