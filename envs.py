"""The three tasks of "Quantile Credit Assignment" (Section 6, Appendix D), and any Gymnasium task, as one batch.

    envs = make("rktd", num_envs=64, device=torch.device("cpu"))
    obs, _ = envs.reset()
    while not envs.finished:
        obs, reward, terminated, truncated, info = envs.step(actions)

Every copy plays one episode and nothing resets itself. Observations are float tensors ready for a network:
[B, height, width, channels] in [-1, 1], or [B, features]. `info` holds the `score` so far and this step's true reward
`noise`; they are for logs and plots, never for the agent.

Importing this file registers HVKTD-v0, RKTD-v0 and Combinatorial-v0, one-copy NumPy views of the same rules.
"""

import ast
import os
import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor

Step = tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]


class TaskError(ValueError):
    """The task cannot be made or played; the message names the cause."""


class Batch(gym.vector.VectorEnv):
    """`num_envs` copies of a task, whose inputs and outputs are tensors on `device`."""

    budget: ClassVar[int] = 1_000_000  # the default length of a training run, in steps
    flags: ClassVar[tuple[str, ...]] = ()  # the task's own defaults, which go before the flags of a command line
    on_device: ClassVar[bool]  # whether an episode is tensor operations alone, which a CUDA graph can hold
    reward_scale = 1.0  # multiplies every reward and its noise, and not the score
    finished: bool  # whether every copy's episode is over; known on the host without reading a tensor

    def __init__(self, num_envs: int, device: torch.device, obs_space: spaces.Box, num_actions: int) -> None:
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        self.num_envs, self.device = num_envs, device
        self.obs_shape, self.num_actions = obs_space.shape, num_actions
        self.single_observation_space, self.single_action_space = obs_space, spaces.Discrete(num_actions)
        self.observation_space = batch_space(obs_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        # Until reset() is given a seed, the tasks draw from torch's default generator, as the agent does. A run then
        # has one random stream to seed and to save, and it is the one that CUDA graphs advance between replays.
        self.generator: torch.Generator | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator = torch.Generator(self.device).manual_seed(seed)
        self.score = torch.zeros(self.num_envs, device=self.device)
        self.t, self.finished = 0, False
        self.begin()
        return self.observe(), {}

    def step(self, actions: Tensor) -> Step:  # type: ignore[override]
        if self.finished:
            raise gym.error.ResetNeeded("the episode is over: call reset()")
        self.t += 1
        reward, noise, terminated = self.advance(actions)
        truncated = torch.zeros_like(terminated)  # a time limit is the task's end: nothing is bootstrapped past it
        return self.observe(), reward, terminated, truncated, {"score": self.score, "noise": noise}

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(self.num_envs, *shape, generator=self.generator, device=self.device)

    def normal(self) -> Tensor:
        return torch.randn(self.num_envs, generator=self.generator, device=self.device)

    def begin(self) -> None:
        """Set up a new episode in every copy."""
        raise NotImplementedError

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Play step `self.t`; return the reward, the part of it that is noise, and which episodes are over."""
        raise NotImplementedError

    def observe(self) -> Tensor:
        raise NotImplementedError

    def picture(self) -> np.ndarray:
        """The first copy as RGB bytes, for people."""
        raise NotImplementedError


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

    on_device = True
    layout: ClassVar[str]  # '#' is wall, two cells thick so that no view leaves its room; all else is floor
    horizon: int

    def __init__(self, num_envs: int, device: torch.device, noise_scale: float) -> None:
        super().__init__(num_envs, device, spaces.Box(-1, 1, (5, 5, 3)), num_actions=4)
        if not 0 <= noise_scale < float("inf"):
            raise TaskError(f"noise_scale must be finite and at least 0, not {noise_scale}")
        rows = self.layout.split()
        self.noise_scale, self.marks, self.width = noise_scale, "".join(rows), len(rows[0])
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

    def ahead(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The cell that each action leads to, [B, 1], and the tile on it, [B]."""
        cell = self.position + self.moves.index_select(0, actions)
        return cell, self.board.gather(1, cell).squeeze(1)

    def enter(self, cell: Tensor, blocked: Tensor) -> None:
        self.position = torch.where(blocked.unsqueeze(1), self.position, cell)
        self.board.scatter_(1, self.position, FLOOR)  # what lay there is picked up

    def clock(self) -> Tensor:
        self.finished = self.t == self.horizon
        return torch.full((self.num_envs,), self.finished, device=self.device)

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
        self.key_end, self.distractor_end, self.horizon = phases[0], phases[0] + phases[1], sum(phases)
        self.key_cells, self.apple_cells, self.start_cells = self.cells("k"), self.cells("a"), self.cells("1")
        self.empty[self.cells("d")] = DOOR

    def begin(self) -> None:
        super().begin()
        self.board.scatter_(1, self.choose(self.key_cells), KEY)
        self.position = self.choose(self.start_cells)
        self.has_key = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cell, tile = self.ahead(actions)
        blocked = tile == WALL
        reward = noise = torch.zeros_like(self.score)
        if self.t <= self.key_end:  # all copies share the clock, so the phase is a Python branch
            self.has_key |= tile == KEY
        elif self.t <= self.distractor_end:
            reward, noise = self.distract(tile)
        else:
            at_door = tile == DOOR
            blocked |= at_door & ~self.has_key
            reward = (at_door & self.has_key).float()  # entering removes the door, so it pays once
            self.score = self.score + reward
        self.enter(cell, blocked)
        if self.t in (self.key_end, self.distractor_end):
            self.position.fill_(self.marks.index("2" if self.t == self.key_end else "3"))
        return reward + noise, noise, self.clock()

    def distract(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """The mean reward and its noise for a step onto `tile` in the second room."""
        raise NotImplementedError


class HighVarianceKeyToDoor(KeyToDoor):
    """Section 6.1: ten apples, each of which pays −8 or +8.2."""

    budget = 300_000_000

    def begin(self) -> None:
        super().begin()
        self.board.scatter_(1, self.choose(self.apple_cells, 10), APPLE)

    def distract(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        eaten, spread = tile == APPLE, 8.1 * self.noise_scale
        return 0.1 * eaten, torch.where(self.uniform() < 0.5, -spread, spread) * eaten


class RandomKeyToDoor(KeyToDoor):
    """Section 6.2: N(0, 1) on every step in the second room, whatever the agent does."""

    budget = 150_000_000

    def distract(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(self.score), self.noise_scale * self.normal()


class Combinatorial(Grid):
    """Section 6.3: pick the good one of two colours for 0.5 + r + U[0, 5], then be shown that draw as a colour."""

    budget = 100_000_000
    # Not the paper's: at its γ and entropy cost a policy settles on one turn, whatever the colours.
    flags = ("--gamma=0.9", "--no-discount-gradient", "--explore-coef=0.45", "--explore-steps=2e7")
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

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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
        noise = 5 * self.noise_scale * (draw - 0.5) * picked
        return (0.5 + 2.5) * picked + good + noise, noise, self.clock()


TASKS: dict[str, type[Grid]] = {"hvktd": HighVarianceKeyToDoor, "rktd": RandomKeyToDoor, "combinatorial": Combinatorial}


class NumpyView(gym.Env):
    """One copy of a paper's task as an ordinary Gymnasium environment, with RGB bytes for observations."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None, noise_scale: float = 1, **kwargs: Any) -> None:
        self.batch = TASKS[task](1, torch.device("cpu"), noise_scale, **kwargs)
        self.render_mode = render_mode
        self.observation_space, self.action_space = spaces.Box(0, 255, (5, 5, 3), np.uint8), spaces.Discrete(4)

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


for env_id, task_name in {"HVKTD-v0": "hvktd", "RKTD-v0": "rktd", "Combinatorial-v0": "combinatorial"}.items():
    gym.register(env_id, f"{__name__}:NumpyView", kwargs={"task": task_name})


# --------------------------------------------------------------------------------------------------- any Gymnasium task

MAX_STEPS = 2_000  # the longest episode of a task that declares no time limit
MIN_SIDE, MAX_SIDE = 5, 21  # images are padded up to what two 3×3 convolutions need, and averaged down to what fits


def numeric(env: gym.Env) -> gym.Env:
    """The task with one array for an observation: an image as it is, anything else flattened (one-hot if discrete)."""
    space = env.observation_space
    if isinstance(space, spaces.Dict):  # MiniGrid's mission, for one, is a string
        keys = [key for key, part in space.items() if is_numeric(part)]
        if keys and len(keys) < len(space):
            gym.logger.warn("the agent does not see %s: not numbers", ", ".join(sorted(set(space) - set(keys))))
            env = gym.wrappers.FilterObservation(env, keys)
    if not is_numeric(env.observation_space):
        raise TaskError(f"observations must be numbers of a fixed shape, not {space}")
    return env if is_image(space) else gym.wrappers.FlattenObservation(env)


def is_numeric(space: gym.Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(is_numeric, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def is_image(space: gym.Space) -> bool:
    """A bounded box with three axes, or with two if it holds bytes."""
    if not (isinstance(space, spaces.Box) and space.is_bounded() and (space.low < space.high).all()):
        return False
    return len(space.shape) == 3 or (len(space.shape) == 2 and space.dtype == np.uint8)


def network_input(raw: np.ndarray, space: spaces.Box) -> Tensor:
    """A batch of the task's own observations, scaled and shaped for the scripts' encoder."""
    if not is_image(space):
        obs = torch.from_numpy(raw)
        return obs.sign() * obs.abs().log1p()  # near the identity for small values; tames large ones, with no state
    obs = torch.from_numpy(2 * (raw - space.low) / (space.high.astype(np.float32) - space.low) - 1).float()
    if obs.ndim == 3:
        obs = obs.unsqueeze(1)  # grey
    elif obs.shape[3] in (1, 3) or obs.shape[3] <= obs.shape[1]:  # channels last; otherwise they are first already
        obs = obs.movedim(3, 1)
    height, width = (min(side, MAX_SIDE) for side in obs.shape[2:])
    obs = torch.nn.functional.adaptive_avg_pool2d(obs, (height, width))
    return torch.nn.functional.pad(obs, (0, max(MIN_SIDE - width, 0), 0, max(MIN_SIDE - height, 0))).movedim(1, 3)


def action_list(space: gym.Space) -> list[Any]:
    """Every action of a discrete space."""
    if isinstance(space, spaces.Discrete):
        return [int(space.start) + i for i in range(space.n)]
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), dtype=np.int8)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.prod(dtype=float) <= 1024:
        return [space.start + np.array(i, space.dtype).reshape(space.shape) for i in np.ndindex(*space.nvec.flat)]
    raise TaskError(f"actions must be discrete (not continuous), with at most 1024 combinations; these are {space}")


class Hosted(Batch):
    """Copies of a Gymnasium task, stepped on the host. A copy whose episode is over is left alone and pays 0.

    N(0, reward_noise²) is added to each reward. The score is the task's own return, without that noise, unless the task
    reports an `info["score"]`; it may also report the noise in its own reward, as `info["noise"]`.
    """

    on_device = False

    def __init__(self, env_id: str, num_envs: int, device: torch.device, reward_noise: float, **kwargs: Any) -> None:
        self.copies = [numeric(gym.make(env_id, disable_env_checker=True, **kwargs)) for _ in range(num_envs)]
        first: Any = self.copies[0]
        self.actions, self.raw_space = action_list(first.action_space), first.observation_space
        self.time_limit, self.reward_noise = first.spec.max_episode_steps, reward_noise
        self.raw = np.zeros((num_envs, *self.raw_space.shape), np.float32)
        shape = network_input(self.raw[:1], self.raw_space).shape[1:]
        super().__init__(num_envs, device, spaces.Box(-np.inf, np.inf, tuple(shape)), len(self.actions))

    def begin(self) -> None:
        # Each episode's seed comes from the run's one stream, so no copy replays another run's, and resuming is exact.
        seeds = torch.randint(2**62, (self.num_envs,), generator=self.generator, device=self.device).tolist()
        for i, env in enumerate(self.copies):
            self.raw[i] = env.reset(seed=seeds[i])[0]
        self.over, self.scores = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, np.float32)

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        playing, chosen = ~self.over, actions.tolist()
        rewards, noises = np.zeros((2, self.num_envs), np.float32)
        for i in np.flatnonzero(playing):
            self.raw[i], rewards[i], terminated, truncated, info = self.copies[i].step(self.actions[chosen[i]])
            self.over[i] = terminated or truncated
            told = {key: info[key] for key in ("score", "noise") if isinstance(info.get(key), Real)}
            self.scores[i], noises[i] = told.get("score", self.scores[i] + rewards[i]), told.get("noise", 0)
        self.finished = bool(self.over.all())
        if not np.isfinite(rewards).all():
            raise TaskError(f"the task gave a NaN or infinite reward on step {self.t}")
        if self.t >= MAX_STEPS and not (self.finished or self.time_limit):
            raise TaskError(f"an episode did not end in {MAX_STEPS} steps: give --env-kwargs max_episode_steps=N")
        self.score, added = self.tensor(self.scores), self.reward_noise * self.normal() * self.tensor(playing)
        reward, noise = (self.reward_scale * (self.tensor(own) + added) for own in (rewards, noises))
        return reward, noise, self.tensor(self.over)

    def observe(self) -> Tensor:
        if not np.isfinite(self.raw).all():
            raise TaskError(f"the task gave a NaN or infinite observation on step {self.t}")
        return network_input(self.raw, self.raw_space).to(self.device)

    def picture(self) -> np.ndarray:
        return np.asarray(self.copies[0].render())

    def close_extras(self, **kwargs: Any) -> None:
        for env in self.copies:
            env.close()


def try_out(probe: Hosted) -> float:
    """Play one random episode, so that a faulty task is refused before a run folder exists; return a reward scale.

    The paper's costs suit returns of a few units. A task that pays or charges on every step, as CartPole does, has
    returns in the hundreds, and the value loss drowns the policy's. The scale holds that steady part to 2.5.
    """
    probe.reset(seed=0)
    rewards = []
    while not probe.finished:
        rewards.append(float(probe.step((probe.uniform() * probe.num_actions).long())[1]))
    probe.close()
    steady = max(min(rewards), -max(rewards), 0) if len(rewards) >= 5 else 0
    return 2.5 / max(steady * (probe.time_limit or len(rewards)), 2.5)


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


def make(
    env: str,
    num_envs: int | None,
    device: torch.device,
    noise_scale: float = 1,
    reward_noise: float = 0,
    reward_scale: float | None = None,
    env_kwargs: Sequence[str] = (),
) -> Batch:
    """A paper's task by its name in TASKS, or a Gymnasium task by its id, with keyword arguments as name=value."""
    kwargs = parse_kwargs(env_kwargs)
    num_envs = num_envs or (256 if env in TASKS else 16)  # the paper's tasks are far noisier than most
    if env in TASKS and (reward_noise or reward_scale not in (None, 1)):
        raise TaskError(f"--reward-noise and --reward-scale are for Gymnasium tasks; {env} takes --noise-scale")
    if env not in TASKS and noise_scale != 1:
        raise TaskError(f"--noise-scale is for {', '.join(TASKS)}; {env} takes --reward-noise")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for my_module:MyTask-v0
    try:
        if env in TASKS:
            return TASKS[env](num_envs, device, noise_scale, **kwargs)
        suggested = try_out(Hosted(env, 1, torch.device("cpu"), 0, **kwargs))
        batch = Hosted(env, num_envs, device, reward_noise, **kwargs)
        batch.reward_scale = reward_scale or suggested
        return batch
    except (gym.error.UnregisteredEnv, ImportError) as error:
        raise TaskError(f"unknown task {env!r} (use {', '.join(TASKS)} or a Gymnasium id): {error}") from error
    except (gym.error.Error, TypeError, ValueError, KeyError) as error:
        raise TaskError(f"cannot play {env!r}: {error}") from error
