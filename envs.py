"""The three tasks of "Quantile Credit Assignment" (Section 6, Appendix D), each as a batch of copies on one device.

    tasks = make("rktd", num_envs=64, device=torch.device("cpu"))
    obs, _ = tasks.reset()
    while not tasks.finished:
        obs, reward, terminated, truncated, info = tasks.step(actions)

Every copy plays one episode, and no copy resets itself. Observations are float tensors that are ready for a network:
[B, height, width, channels] or [B, features]. `info` holds the `score` so far and the `noise` in this step's reward.
Both are for logs and plots, and the agent sees neither.

Importing this file registers HVKTD-v0, RKTD-v0 and Combinatorial-v0, which play one copy through Gymnasium's API.
For any other task, `make` turns to other_envs.py.
"""

import ast
import importlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from types import ModuleType
from typing import Annotated, Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import spaces
from torch import Tensor

Step = tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]


class TaskError(ValueError):
    """The task cannot be made or played; the message names the cause."""


class Batch:
    """`num_envs` copies of a task, whose inputs and outputs are tensors on `device`.

    A task of your own sets `horizon` and writes `begin`, `advance` and `observe`: see docs/tasks.md.
    """

    # The value of each setting that a script leaves as None. The entropy bonus falls to 0, because a rare large
    # reward makes all other rewards tiny once they are normalised, and a lasting bonus would outweigh them.
    defaults: ClassVar[dict[str, Any]] = {"num_envs": 16, "total_timesteps": 1_000_000, "gamma": 0.9999}
    defaults |= {"ent_coef": 0.0, "explore_coef": 0.02, "explore_steps": 9e5}
    on_device = False  # set it if an episode is tensor operations alone, so that a CUDA graph may capture it
    recording = False  # set it to keep `infos` and `pictures`, which have an entry for the reset and for each step
    learning = True  # clear it to stop a normalised task's statistics from changing
    max_grad_norm = torch.inf  # where the gradient is clipped, unless --max-grad-norm is given
    horizon: int  # every episode is over by this step
    score: Tensor  # [B], what to report of the episode so far; if a task leaves it unset, its return is reported

    def __init__(self, num_envs: int, device: torch.device, obs_shape: Sequence[int], num_actions: int) -> None:
        self.num_envs = num_envs
        self.device = device
        self.obs_shape = tuple(obs_shape)
        self.num_actions = num_actions
        self.noise = torch.zeros(num_envs, device=device)  # the part of the latest reward that is luck, if it is known
        self.info: dict[str, Any] = {}  # any other values to record, each [B]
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
        """What each copy shows the agent, [B, *obs_shape]."""
        raise NotImplementedError("observe")

    def picture(self) -> np.ndarray | None:
        """The first copy as RGB bytes, for people to look at; None if the task is not drawn."""
        return None

    def reset(self, *, seed: int | None = None) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator = torch.Generator(self.device).manual_seed(seed)
        self.t = 0
        self.finished = False  # whether every episode is over; known on the host without reading a tensor
        self.paid: list[Tensor] = []  # each step's rewards, in the task's own units
        self.infos: list[dict[str, Tensor]] = []
        self.pictures: list[np.ndarray] = []
        self.begin()
        if self.recording:
            self.record()
        return self.observe(), {}

    def step(self, actions: Tensor) -> Step:
        if self.finished:
            raise gym.error.ResetNeeded("the episode is over: call reset()")
        self.t += 1
        reward, terminated = self.advance(actions)
        self.paid.append(reward)
        self.finished |= self.t == self.horizon
        if self.recording:
            self.record()
        truncated = torch.zeros_like(terminated)  # a time limit is the task's end: nothing is bootstrapped past it
        return self.observe(), reward, terminated, truncated, {"score": self.score, "noise": self.noise}

    def record(self) -> None:
        """Extend `infos` and `pictures`. Every entry of `infos` has the same keys, with NaN for a missing value."""
        info = self.info | {"score": self.score, "noise": self.noise * (self.t > 0)}
        entry = {key: value.to(torch.float64, copy=True) for key, value in info.items()}
        self.infos.append(entry)
        missing = torch.full_like(entry["score"], torch.nan)
        for key in self.infos[0].keys() - entry.keys():
            entry[key] = missing
        for key in entry.keys() - self.infos[0].keys():
            for earlier in self.infos[:-1]:
                earlier[key] = missing
        if (picture := self.picture()) is not None:
            self.pictures.append(np.array(picture))

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(self.num_envs, *shape, generator=self.generator, device=self.device)

    def normal(self) -> Tensor:
        return torch.randn(self.num_envs, generator=self.generator, device=self.device)

    def describe(self) -> str:
        """What the agent sees, for the first line of a run."""
        return "×".join(map(str, self.obs_shape)) + " pixels"

    def results(self) -> dict[str, Tensor]:
        """The batch's mean return and mean score, in the task's own units."""
        return {"episodic_return": torch.stack(self.paid).sum(0).mean(), "score": self.score.mean()}

    def in_own_units(self, returns: Tensor) -> Tensor:
        """The latest batch's returns, values or quantiles, [T, B, ...], from the agent's units into the task's."""
        return returns

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep for the agent's inputs to stay as they are."""
        return {}

    def close(self) -> None:
        pass


# ---------------------------------------------------------------------------------------------------- the paper's tasks

WALL, FLOOR, AGENT, KEY, DOOR, APPLE, SQUARE = range(7)  # tiles; SQUARE + i is the i-th colour to choose from
ANSWER, SHADES = SQUARE + 10, 256  # ANSWER + i is the square whose shade shows the noise, in 256 bins
PALETTE = [
    (25, 25, 25), (204, 204, 204), (228, 148, 109), (159, 81, 44), (134, 206, 235), (140, 178, 0),
    (255, 0, 0), (0, 255, 255), (0, 0, 255), (255, 255, 0), (0, 128, 0),  # the five good colours
    (0, 255, 0), (255, 0, 255), (255, 128, 0), (0, 128, 255), (128, 0, 128),  # the five bad ones
    *((shade, 96, 255 - shade) for shade in range(SHADES)),
]  # fmt: skip


class Grid(Batch):
    """Rooms side by side on one board, four moves (up, down, left, right), and a 5×5 view centred on the agent."""

    defaults = Batch.defaults | {"num_envs": 256, "ent_coef": 0.01, "explore_coef": 0.0, "explore_steps": 1e7}
    on_device = True
    layout: ClassVar[str]  # '#' is wall and all else is floor. Walls are two cells thick, to hide the next room.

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
        """Which episodes are over, [B]. They all end together, at the horizon."""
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
    """  # k, a and d mark where the key, apples and door may lie; 1, 2 and 3 mark where each phase starts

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

    defaults = Grid.defaults | {"total_timesteps": 300_000_000}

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

    defaults = Grid.defaults | {"total_timesteps": 150_000_000}

    def distract(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(self.score), self.noise_scale * self.normal()


class Combinatorial(Grid):
    """Section 6.3: pick one of two colours for 0.5 + U[0, 5], plus 1 if it is good. Then a square shows the draw."""

    defaults = Grid.defaults | {"total_timesteps": 100_000_000}
    # These are not the paper's settings, with which the policy learns to turn the same way whatever the colours.
    defaults |= {"gamma": 0.9, "explore_coef": 0.45, "explore_steps": 2e7}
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


# --------------------------------------------------------------------------------------------------- a task by its name

Kwargs = Annotated[tuple[str | tuple[str, ...], ...], tyro.conf.UseAppendAction]  # --env-kwargs may be repeated
CONSTANTS = {"true": True, "false": False, "none": None}
SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def merge_kwargs(groups: Sequence[str | Sequence[str]]) -> tuple[str, ...]:
    """The last name=value given for each name. Repeating --env-kwargs gives the pairs in groups."""
    pairs = [pair for group in groups for pair in ([group] if isinstance(group, str) else group)]
    return tuple(sorted({pair.partition("=")[0].strip(): pair for pair in pairs}.values()))


def parse_kwargs(pairs: Sequence[str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """{"a": 1, "b": False} from ["a=1", "b=no"]. A word such as no stays text if its argument's default is text."""
    kwargs = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not key.isidentifier():
            raise TaskError(f"--env-kwargs takes name=value, not {pair!r}")
        words = CONSTANTS if isinstance(defaults.get(key), str) else CONSTANTS | SWITCHES
        try:
            kwargs[key] = words[text.lower()] if text.lower() in words else ast.literal_eval(text)
        except (ValueError, SyntaxError):
            if isinstance(defaults.get(key), bool):  # Python would take any text for true
                raise TaskError(f"{key} must be true or false, not {text!r}") from None
            kwargs[key] = text
    return kwargs


def spelling(env: str) -> str:
    """The short name of a paper's task, from its name or id in any letter case. Any other name is left as it is."""
    name = env.lower().removesuffix("-v0")
    return name if name in TASKS else env


def other_envs(env: str) -> ModuleType:
    """The module other_envs.py, which only a task that is not the paper's needs."""
    try:
        return importlib.import_module("other_envs")
    except ModuleNotFoundError as error:
        raise TaskError(f"{env} is not one of {', '.join(TASKS)}: copy other_envs.py to beside {__file__}") from error


def task_class(env: str) -> type[Batch]:
    return TASKS.get(spelling(env)) or other_envs(env).task_class(env)


def defaults(env: str) -> dict[str, Any]:
    """The task's own value for each setting that a script leaves as None."""
    return Batch.defaults | task_class(env).defaults


def sources(env: str) -> list[str]:
    """The files that define a task."""
    return [__file__] if spelling(env) in TASKS else [__file__, *other_envs(env).sources(env)]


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
    """A batch that is ready to play: a paper's task by its name, a Gymnasium task by its id, or my_module:MyBatch.

    `saved` is the `state_dict()` of the batch that an agent was trained on.
    """
    device = find_device(device)
    kind: Any = task_class(env)
    num_envs = num_envs or defaults(env)["num_envs"]
    pairs = merge_kwargs(env_kwargs)
    if kind not in TASKS.values():
        if noise_scale != 1:
            raise TaskError(f"--noise-scale is for {', '.join(TASKS)}; {env} takes --reward-noise")
        rewards = reward_noise, reward_scale
        return other_envs(env).make(env, num_envs, device, *rewards, pairs, gamma, saved or {}, num_workers)
    if reward_noise or reward_scale not in (None, 1):
        raise TaskError(f"--reward-noise and --reward-scale are for your own tasks; {env} takes --noise-scale")
    if num_workers > 1:
        raise TaskError(f"--num-workers is for Gymnasium tasks; {env} takes --num-threads")
    try:
        return kind(num_envs, device, **{"noise_scale": noise_scale} | parse_kwargs(pairs, {}))
    except TypeError as error:
        raise TaskError(f"{env} cannot take --env-kwargs {' '.join(pairs)}: {error}") from error
