"""Any task that is not the paper's, as an `envs.Batch`. `envs.make` imports this file when such a task is named.

`Hosted` steps the copies of a Gymnasium task. `Normalized` wraps that, or a user's own `Batch`, and scales its
observations and rewards to suit the paper's settings. docs/tasks.md states the rules.
"""

import copy
import importlib
import inspect
import math
import multiprocessing
import os
import random
import signal
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise, product
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, _find_spec, load_env_creator
from torch import Tensor

from envs import TASKS, Batch, Step, TaskError, parse_kwargs

CPU = torch.device("cpu")
MAX_STEPS = 10_000  # an episode of a task that declares no time limit is cut here
MAX_INPUTS, MAX_ACTIONS, MAX_COPIES = 2**18, 2**16, 2**16


@contextmanager
def blamed(env: str) -> Iterator[None]:
    """Run a user's code without the agent's autocast and no_grad, and turn what it raises into a one-line TaskError."""
    autocast = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", False)  # much quicker than a torch.autocast block, and this runs at every step
    try:
        with torch.set_grad_enabled(True):
            yield
    except TaskError:
        raise
    except (gym.error.UnregisteredEnv, ImportError) as error:
        raise TaskError(f"unknown task {env!r} (use {', '.join(TASKS)} or a Gymnasium id): {error}") from error
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise TaskError(f"cannot play {env!r}: {error!r}, at {place.filename}:{place.lineno}") from error
    finally:
        torch.set_autocast_enabled("cpu", autocast)


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for a task, and restore them afterwards, so that the run's stream is untouched."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.cuda.current_device()  # this call also creates CUDA's generators
        generators.append(torch.cuda.default_generators[index])
    with ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


def seed_globals(seed: int) -> None:
    """Seed NumPy's and Python's global generators, for a task that draws from them."""
    np.random.seed(seed)
    random.seed(seed)


def check_size(obs_shape: Sequence[int]) -> None:
    if math.prod(obs_shape) > MAX_INPUTS:
        raise TaskError(f"an observation may be at most {MAX_INPUTS:,} numbers, and these are {math.prod(obs_shape):,}")


def default_arguments(creator: Any) -> dict[str, Any]:
    """The default of each argument of a function, or of a class and the classes that it inherits from."""
    found: dict[str, Any] = {}
    for part in reversed(getattr(creator, "__mro__", [creator])):
        with suppress(ValueError):  # a built-in has no signature
            found |= {name: argument.default for name, argument in inspect.signature(part).parameters.items()}
    return found


# ----------------------------------------------------------------------------------------------------- a Gymnasium task

Outcome = tuple[np.ndarray, float, bool, dict[str, float]]  # one copy's observation, reward, end of episode and info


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


def flatten(space: Any, obs: Any) -> np.ndarray:
    """An observation as a vector, with discrete parts one-hot. Unlike Gymnasium's `flatten`, it casts no value."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return np.ravel(obs)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        values = (np.ravel(obs) - space.start.ravel()).tolist()
        if not all(value in range(size) for value, size in zip(values, sizes, strict=True)):
            raise TaskError(f"the task gave the observation {obs!r}, which is not in {space}")
        return np.concatenate([np.arange(size) == value for value, size in zip(values, sizes, strict=True)])
    if isinstance(space, spaces.OneOf):
        chosen = flatten(space[obs[0]], obs[1])
        return np.concatenate([[obs[0]], chosen, chosen[:1].repeat(spaces.flatdim(space) - 1 - len(chosen))])
    keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
    return np.concatenate([flatten(space[key], obs[key]) for key in keys])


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


def number(value: Any) -> float | None:
    """The one number or flag that `value` holds, even in an array or a tensor; None if it holds anything else."""
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, int | float):
            value = value.item() if torch.is_tensor(value) else np.asarray(value).item()
        return None if isinstance(value, str | bytes) else float(value)
    return None


def spaces_in(env: Any) -> list[gym.Space]:
    """Every space that a task or one of its wrappers holds."""
    held = [env.observation_space, env.action_space]
    held += [value for owner in (env, *type(env).__mro__) for value in vars(owner).values()]
    held += spaces_in(env.env) if isinstance(env, gym.Wrapper) else []
    return list({id(value): value for value in held if isinstance(value, gym.Space)}.values())


class Copies(gym.Env):
    """The copies of a Gymnasium task that one process steps.

    It is a `gym.Env` only so that Gymnasium's `AsyncVectorEnv` can run it in a worker and call its methods there.
    """

    observation_space = action_space = spaces.Discrete(1)

    def __init__(self, env: str, spec: EnvSpec, kwargs: dict[str, Any], lossy: bool, indices: range) -> None:
        self.name = env
        self.new_copy = lambda: gym.make(spec, disable_env_checker=True, **copy.deepcopy(kwargs))
        self.flatten: Any = spaces.flatten if lossy else flatten
        self.indices = indices  # which of the batch's copies these are
        self.envs: dict[int, Any] = {}
        self.masks_actions = False

    def run(self, method: str, seed: int, device: torch.device, *arguments: Any) -> Any:
        """Call one of the methods below. A fault is returned, since Gymnasium prints a traceback for a raised one."""
        self.seed = (seed + self.indices.start * 2**31 // self.indices.step) % 2**32  # far from other processes' seeds
        try:
            with blamed(self.name), own_randomness(self.seed, device):
                return getattr(self, method)(*arguments)
        except TaskError as error:
            return error

    def become_worker(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run, which then closes its workers
        multiprocessing.current_process().daemon = False  # or the task could not start a process of its own
        torch.set_num_threads(1)

    def open(self) -> None:
        """Make the copies, and refuse a task that cannot be played."""
        task_class(self.name)  # imports the user's module in a worker too
        seed_globals(self.seed)
        first = self.envs[self.indices[0]] = self.new_copy()
        self.space: Any = visible_part(first.observation_space)
        self.actions = action_list(first.action_space)
        axes = len(self.space.shape) if isinstance(self.space, spaces.Box) else 0
        self.flat = not (axes == 3 or (axes == 2 and self.space.dtype == np.uint8))
        self.shape = (spaces.flatdim(self.space),) if self.flat else tuple(self.space.shape or ())
        if self.flat:
            check_size(self.shape)
        self.envs |= {i: self.new_copy() for i in self.indices[1:]}
        self.spaces = {i: spaces_in(env) for i, env in self.envs.items()}
        if len(self.envs) > 1 and any(map(self.shares_simulator, {0, len(self.actions) - 1})):
            raise TaskError("the task's copies share one simulator: give each its own, or use --num-envs 1")

    def outcome(self, obs: Any, reward: Any, over: bool, info: dict[str, Any], all_keys: bool) -> Outcome:
        """Check what a copy returned, and convert it. Of its info, only score and noise are kept unless `all_keys`."""
        array = self.flatten(self.space, obs) if self.flat else np.asarray(obs)
        if array.shape != self.shape:
            raise TaskError(f"the task gave an observation of shape {np.shape(obs)}, which is not in {self.space}")
        if (paid := number(reward)) is None:
            raise TaskError(f"a reward must be one number, not {reward!r}")
        keys = info if all_keys else info.keys() & ("score", "noise")
        numbers = {str(key): value for key in keys if (value := number(info[key])) is not None}
        return array.copy(), paid, over, numbers  # a task may overwrite the array that it returned

    def seed_spaces(self, i: int, seed: int) -> None:
        for k, space in enumerate(self.spaces[i], 1):
            space.seed(seed + k * 2**32)  # with the task's own seed, a space would repeat the task's draws

    def reset_copy(self, i: int, seed: int, all_keys: bool = False) -> Outcome:
        self.seed_spaces(i, seed)
        result = self.envs[i].reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TaskError("the task's reset() must return (observation, info), as Gymnasium's API has it")
        self.masks_actions |= "action_mask" in result[1]
        return self.outcome(result[0], 0, False, result[1], all_keys)

    def step_copy(self, i: int, action: int, all_keys: bool = False) -> Outcome:
        try:
            result = self.envs[i].step(copy.deepcopy(self.actions[action]))  # a task may edit the action
        except Exception as error:
            if self.masks_actions:
                raise TaskError(f"step() raised {error!r}; these agents ignore the task's action_mask") from error
            raise
        if len(result) != 5:
            raise TaskError("the task's step() must return (observation, reward, terminated, truncated, info)")
        obs, reward, terminated, truncated, info = result
        return self.outcome(obs, reward, bool(terminated or truncated), info, all_keys)

    def reset_copies(self, seeds: list[int], all_keys: bool) -> dict[int, Outcome]:
        seed_globals(self.seed)
        return {i: self.reset_copy(i, seeds[i], all_keys) for i in self.indices}

    def step_copies(self, actions: dict[int, int], all_keys: bool) -> dict[int, Outcome]:
        return {i: self.step_copy(i, actions[i], all_keys) for i in self.indices if i in actions}

    def first_step(self, seed: int, action: int, disturbed: bool) -> tuple[bytes, float, bool]:
        """Reset the first copy and step it with fixed random draws. If `disturbed`, play the second copy in between."""
        first, second = self.indices[:2]
        seed_globals(seed)
        self.reset_copy(first, seed)
        if disturbed:
            seed_globals(100)
            self.reset_copy(second, 100)
            self.step_copy(second, action)
        seed_globals(0)
        torch.default_generator.manual_seed(0)
        self.envs[first].np_random = np.random.default_rng(0)
        self.seed_spaces(first, 0)
        obs, reward, over, _ = self.step_copy(first, action)
        return obs.tobytes(), reward, over

    def shares_simulator(self, action: int) -> bool:
        """True if playing the second copy overwrites the first copy's state."""
        step = partial(self.first_step, action=action)
        disturbed = step(0, disturbed=True)
        if any(step(seed, disturbed=True) != disturbed for seed in range(1, 8)):
            return False  # the first copy still remembers how it was reset
        for seed in range(8):
            alone = step(seed, disturbed=False)
            if alone != disturbed:  # a task that ignores its seed differs by chance, so the difference must repeat
                repeats = ((step(seed, disturbed=False), step(seed, disturbed=True)) for _ in range(10))
                return all(pair == (alone, disturbed) for pair in repeats)
        return False

    def close(self) -> None:
        for env in self.envs.values():
            env.close()


class Hosted(Batch):
    """A Gymnasium task, stepped on the CPU. A copy whose episode is over is not stepped again.

    With W processes, process w steps copies w, w + W, w + 2W and so on. Process 0 is the run's own.
    """

    def __init__(
        self, env: str, num_envs: int, device: torch.device, pairs: Sequence[str], lossy: bool, num_workers: int
    ) -> None:
        if num_envs > MAX_COPIES:
            raise TaskError(f"a Gymnasium task may have at most {MAX_COPIES:,} copies: lower --num-envs")
        spec = _find_spec(env)  # workers are sent the spec, since they cannot look up what a notebook registered
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        kwargs = parse_kwargs(pairs, default_arguments(creator) | spec.kwargs)
        W = min(num_workers, num_envs)
        shares: Any = [partial(Copies, env, spec, kwargs, lossy, range(w, num_envs, W)) for w in range(W)]
        self.device = device
        self.copies = shares[0]()
        self.workers = gym.vector.AsyncVectorEnv(shares[1:], context="spawn") if W > 1 else None
        try:
            if self.workers:
                self.workers.call("become_worker")
            self.everywhere("open", torch.initial_seed())
        except BaseException:
            self.close()
            raise
        super().__init__(num_envs, device, self.copies.shape, len(self.copies.actions))
        self.horizon = self.copies.envs[0].spec.max_episode_steps or MAX_STEPS

    def everywhere(self, method: str, seed: int, *arguments: Any) -> dict[int, Outcome]:
        """Run a method of `Copies` in every process at once, and gather the copies' outcomes."""
        try:
            if self.workers:
                self.workers.call_async("run", method, seed, CPU, *arguments)
            answers = [self.copies.run(method, seed, self.device, *arguments)]
            answers += self.workers.call_wait() if self.workers else []
        except (EOFError, ConnectionError):
            raise TaskError("a worker process died: try the task with --num-workers 1") from None
        outcomes: dict[int, Outcome] = {}
        for answer in answers:
            if isinstance(answer, TaskError):
                raise answer
            outcomes |= answer or {}
        return outcomes

    def begin(self) -> None:
        # Each episode's seed comes from the run's one stream, so no copy replays another run's, and resuming is exact.
        draws = torch.randint(2**31, (self.num_envs + 1,), generator=self.generator, device=self.device)
        self.seed, *seeds = draws.tolist()
        self.views: list[Any] = [None] * self.num_envs
        self.over = np.zeros(self.num_envs, bool)
        self.scores = np.full(self.num_envs, np.nan)  # NaN until a copy gives info["score"]
        self.gather(self.everywhere("reset_copies", self.seed, seeds, self.recording))

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        playing = {i: action for i, action in enumerate(actions.tolist()) if not self.over[i]}
        rewards = self.gather(self.everywhere("step_copies", self.seed + self.t, playing, self.recording))
        self.finished = bool(self.over.all())
        if self.t == self.horizon and not self.finished:
            advice = "set a time limit with --env-kwargs max_episode_steps=N"
            warnings.warn(f"episodes are cut at {self.t:,} steps: {advice}", stacklevel=1)
        return self.tensor(rewards), self.tensor(self.over)

    def gather(self, outcomes: dict[int, Outcome]) -> np.ndarray:
        """Keep what the copies returned, and give back their rewards."""
        rewards = np.zeros(self.num_envs)
        info: dict[str, np.ndarray] = defaultdict(lambda: np.full(self.num_envs, np.nan))
        info |= {"score": self.scores, "noise": np.zeros(self.num_envs)}
        for i, outcome in outcomes.items():
            self.views[i], rewards[i], self.over[i], numbers = outcome
            for key, value in numbers.items():
                info[key][i] = value
        if not np.isfinite(rewards).all():
            raise TaskError(f"the task gave a NaN or infinite reward on step {self.t}")
        self.info = {key: self.tensor(values) for key, values in info.items()}
        self.noise = self.info["noise"]
        if hasattr(self, "score") or not np.isnan(self.scores).all():
            self.score = self.info["score"]
        return rewards

    def observe(self) -> Tensor:
        views = np.array(self.views)
        if not np.isfinite(views).all():
            raise TaskError(f"the task gave a NaN or infinite observation on step {self.t}")
        return torch.from_numpy(views).to(self.device)

    def shows_bright_bytes(self) -> bool:
        """True if the observations are bytes, and one over 63 appears in a random episode."""
        if self.copies.space.dtype != np.uint8:
            return False
        actions = np.random.default_rng(0).integers(self.num_actions, size=min(self.horizon, MAX_STEPS))
        with own_randomness(0, self.device):
            obs, _, over, _ = self.copies.reset_copy(0, seed=0)
            for action in actions:
                if over or obs.max() > 63:
                    break
                obs, _, over, _ = self.copies.step_copy(0, action)
        return obs.max() > 63

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.copy()).to(self.device)  # several times quicker than torch.tensor

    def picture(self) -> np.ndarray | None:
        first = self.copies.envs[0]
        return np.asarray(first.render()) if first.render_mode == "rgb_array" else None

    def close(self) -> None:
        if self.workers:
            with suppress(EOFError, ConnectionError), warnings.catch_warnings(action="ignore"):
                self.workers.close(timeout=5)  # this fails if a worker has died, and warns after Ctrl-C
            self.workers.closed = True
            for process in self.workers.processes:
                process.kill()
        self.copies.close()


# ------------------------------------------------------------------------------ any task, in units that suit the agent

RETURN_SIZE = 2.0  # rewards are scaled until returns are typically of this size
MIN_SIDE, PICTURE_SIDE = 5, 21  # planes are padded to what two 3×3 convolutions need, and a picture is averaged down


class Moments:
    """A running count, mean and variance. Unlike Gymnasium's, they leave out padding and a CUDA graph can hold them."""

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
        values = values.double().reshape(counted.numel(), -1, len(mean))
        counted = counted.reshape(-1, 1, 1)
        # The mean starts at one of the values. Rounding then cannot give a constant a tiny variance to divide by.
        first = values.index_select(0, counted.flatten().byte().argmax(0, keepdim=True))[0, 0]
        mean = torch.where((count == 0) & counted.any(), first, mean)
        total = count + counted.sum() * values.shape[1]
        shift = (values - mean).where(counted, 0).sum((0, 1)) / total.clamp(min=1)
        squares = (values - (mean + shift)).where(counted, 0).square().sum((0, 1))
        variance = (count * (variance + shift.square()) + squares) / total.clamp(min=1)
        self.state.copy_(torch.stack([total, mean + shift, variance]))


def signed_log(x: Tensor) -> Tensor:
    return x.abs().log1p().copysign(x)


def divisor(size: Tensor) -> Tensor:
    """`size`, or 1 where it is 0."""
    return size.where(size > 0, 1)


def layout(task: Batch) -> tuple[int | None, tuple[int, ...]]:
    """The axis of a task's channels, and the height and width that the agent sees. A vector has (None, ())."""
    shape = task.obs_shape
    if len(shape) == 2 and isinstance(task, Hosted):
        shape += (1,)  # a grey picture
    if len(shape) != 3:
        return None, ()
    channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
    channels, *sides = shape if channels_first else (shape[2], *shape[:2])
    # Only a picture is resized: large, bright bytes in a few channels. A board or a table keeps every value.
    if isinstance(task, Hosted) and min(sides) > 32 and channels <= 4 and task.shows_bright_bytes():
        sides = [PICTURE_SIDE, PICTURE_SIDE]
    return 0 if channels_first else 2, tuple(sides)


class Normalized(Batch):
    """A user's task, with observations and rewards scaled by running statistics that change only between batches.

    It also adds N(0, reward_noise²) to each reward, and keeps an episode that is over from paying or starting again.
    """

    def __init__(
        self, env: str, task: Batch, gamma: float, reward_noise: float, reward_scale: float | None, saved: dict
    ) -> None:
        self.env = env
        self.task = task
        self.gamma = gamma
        self.reward_noise = reward_noise
        self.reward_scale = reward_scale
        self.horizon = task.horizon
        self.on_device = task.on_device
        self.learning = saved.get("learning", False)  # a new task starts to learn after its random batch
        self.usual_length = saved.get("usual_length", 0)  # the length of most episodes in that batch, or else 0
        self.own_score = saved.get("own_score", False)  # whether the task reports a score in place of its return
        self.lossy = saved.get("lossy", False)  # a migrated run was trained on values that were cast and clipped
        self.sizes = f"observations of shape {task.obs_shape} and {task.num_actions} actions"
        if saved.get("sizes", self.sizes) != self.sizes:
            raise TaskError(f"{env} now has {self.sizes}, but the run was trained on {saved['sizes']}")
        chosen: tuple[Any, Any] = saved.get("layout") or layout(task)
        self.channel_axis, self.sides = chosen
        if self.channel_axis is None:
            shape = [math.prod(task.obs_shape)]
        else:
            shape = [*(max(side, MIN_SIDE) for side in self.sides), (*task.obs_shape, 1)[self.channel_axis]]
        check_size(shape)
        super().__init__(task.num_envs, task.device, shape, task.num_actions)
        # "reward" covers all but an episode's last reward, and "return" covers the squares of the centred returns.
        self.moments = {name: Moments(1, self.device) for name in ("reward", "last reward", "return")}
        self.moments["observation"] = Moments(self.obs_shape[-1], self.device)
        for name, state in saved.get("moments", {}).items():
            self.moments[name].state = state.to(self.device, copy=True)
        # A run that was saved without a largest return had no limits on extreme episodes, and goes on without them.
        largest = saved.get("largest_return", torch.tensor(torch.inf if saved else 0))
        self.largest_return = largest.to(self.device, torch.float64, copy=True)
        if reward_scale is None and largest.isfinite():
            self.max_grad_norm = 1.0  # RMSprop would take tiny steps for hundreds of updates after one huge gradient
        if not saved:
            self.play_at_random()

    @torch.no_grad()
    def play_at_random(self) -> None:
        """Play one batch, which starts the statistics and finds a faulty task before the run writes anything."""
        self.reset()
        while not self.finished:
            self.step((self.uniform() * self.num_actions).long())
        lengths = (~torch.stack(self.overs)).sum(0).tolist()
        length, count = Counter(lengths).most_common(1)[0]
        self.usual_length = length if count > self.num_envs / 2 else 0
        self.learning = True
        self.learn()
        for name, moments in self.moments.items():
            if not moments.state.isfinite().all():
                raise TaskError(f"the task gave a NaN or infinite {name}")

    def begin(self) -> None:
        self.task.generator = self.generator
        self.task.recording = self.recording
        self.task.t = 0
        self.task.finished = False
        self.task.info = {}
        if not (self.on_device or isinstance(self.task, Hosted)):
            seed_globals(int(torch.randint(2**31, (), generator=self.generator, device=self.device)))
        with blamed(self.env):
            self.task.begin()
        self.score = self.total = torch.zeros(self.num_envs, dtype=torch.float64, device=self.device)
        self.overs = [self.score.bool()]  # which episodes were over before each step
        self.info = self.task.info
        self.seen: list[Tensor] = []
        self.obs_mean = self.moments["observation"].mean
        self.obs_unit = divisor(self.moments["observation"].variance.sqrt())
        means = self.mean_rewards()
        self.means = means if self.on_device else means.tolist()  # Python's arithmetic is quicker than torch's
        # √(E Z⁴ / E Z²) is the size of the returns that are not 0. Plain √(E Z²) would inflate a rare reward.
        squares = self.moments["return"]
        self.reward_unit = (squares.mean + squares.variance / divisor(squares.mean)).sqrt() / RETURN_SIZE

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        self.task.t = self.t
        with blamed(self.env):
            reward, over = self.task.advance(actions.clone())
        if not all(torch.is_tensor(part) and part.shape == actions.shape for part in (reward, over)):
            raise TaskError(f"advance() must give two tensors of shape [{self.num_envs}]")
        self.finished = self.task.finished
        was_over = self.overs[-1]
        self.overs.append(was_over.logical_or(over) if self.t < self.horizon else torch.ones_like(was_over))
        reward = (reward.float() if self.lossy else reward).double().masked_fill(was_over, 0)
        self.total = self.total + reward
        if hasattr(self.task, "score"):
            self.own_score = True
            score = self.task.score.double()
            self.score = torch.where(was_over, self.score, torch.where(score.isnan(), self.total, score))
        else:
            self.score = self.total
        if self.recording:
            self.info = {key: x.double().masked_fill(was_over, torch.nan) for key, x in self.task.info.items()}
        self.noise = torch.where(was_over, 0, self.task.noise)
        if self.reward_noise:
            added = self.reward_noise * self.normal().masked_fill(was_over, 0)
            reward, self.noise = reward + added, self.noise + added
        return reward, self.overs[-1]

    def observe(self) -> Tensor:
        with blamed(self.env):
            obs = self.task.observe()
        if not torch.is_tensor(obs) or obs.shape != (self.num_envs, *self.task.obs_shape):
            raise TaskError(f"observe() must give a tensor of shape {[self.num_envs, *self.task.obs_shape]}")
        self.seen.append(self.arranged(obs))
        scaled = ((self.seen[-1].double() - self.obs_mean) / self.obs_unit).float()
        # A rare value lies many deviations out. A logarithm brings it in, and keeps it apart from other values.
        if self.channel_axis is None:
            return signed_log(scaled)
        limit = math.sqrt(math.prod(self.sides))  # a single piece on an empty board lies this many deviations out
        within = scaled.clamp(-limit, limit)
        planes = scaled.clamp(-10, 10) if self.lossy else within + signed_log(scaled - within)
        return F.pad(planes, (0, 0, 0, self.obs_shape[1] - self.sides[1], 0, self.obs_shape[0] - self.sides[0]))

    def arranged(self, obs: Tensor) -> Tensor:
        """A copy of the task's observations as [B, features] or [B, height, width, channels]."""
        if self.channel_axis is None:
            return obs.reshape(self.num_envs, -1).clone()
        planes = (obs.unsqueeze(3) if obs.ndim == 3 else obs).movedim(1 + self.channel_axis, 1)
        if planes.shape[2:] != self.sides or self.lossy:
            planes = F.adaptive_avg_pool2d(planes.float(), self.sides)
        return planes.movedim(1, 3).clone(memory_format=torch.contiguous_format)

    def step(self, actions: Tensor) -> Step:
        obs, reward, over, truncated, info = super().step(actions)
        if self.reward_scale is not None:
            reward = self.reward_scale * reward
        else:
            reward = self.centred(reward, self.t, over, self.means).masked_fill(self.overs[-2], 0)
            # If no return has varied yet, the batch's first unusual reward sets the unit for the rest of the batch.
            self.reward_unit = self.reward_unit.where(self.reward_unit > 0, reward.abs().max())
            reward = reward / divisor(self.reward_unit)
        if self.finished and self.learning:
            self.learn()
        return obs, reward.float(), over, truncated, info

    def mean_rewards(self) -> Tensor:
        """The mean of the rewards before an episode's last, and the mean of its last."""
        return torch.cat([self.moments["reward"].mean, self.moments["last reward"].mean])

    def potential(self, t: Any, means: Any) -> Any:
        """Φ_t, the return from step t of an episode of the usual length that pays the mean rewards."""
        reward, last_reward = means
        left = (self.usual_length - t) * (t < self.usual_length)  # the steps before the last, or 0 if t is past it
        discounts = left if self.gamma == 1 else (1 - self.gamma**left) / (1 - self.gamma)
        return discounts * reward + self.gamma**left * last_reward

    def centred(self, rewards: Tensor, t: Any, last: Tensor, means: Any) -> Tensor:
        """Rewards shaped so that each return Z_t becomes Z_t − Φ_t. Since Φ depends on t alone, no action gains."""
        reward, last_reward = means
        # This is Φ_t − γ Φ_{t+1}, written out so that a constant reward becomes exactly 0.
        fall = (t < self.usual_length) * reward + (t >= self.usual_length) * last_reward * (1 - self.gamma)
        return torch.where(last, rewards - self.potential(t, means), rewards - fall)

    def in_own_units(self, returns: Tensor) -> Tensor:
        if self.reward_scale is not None:
            return returns.double() / self.reward_scale
        t = torch.arange(1, len(returns) + 1, dtype=torch.float64, device=self.device)
        potential = self.potential(t, self.means).view(-1, *[1] * (returns.ndim - 1))
        return returns * divisor(self.reward_unit) + potential

    def return_sizes(self, rewards: Tensor, playing: Tensor, last: Tensor) -> Tensor:
        """|Z_t − Φ_t| for a whole batch, [T, B]."""
        t = torch.arange(1, len(rewards) + 1, dtype=torch.float64, device=self.device).unsqueeze(1)
        returns = self.centred(rewards, t, last, self.mean_rewards()) * playing
        for earlier, later in reversed(list(pairwise(returns))):
            earlier.add_(later, alpha=self.gamma)
        return returns.abs()

    def learn(self) -> None:
        """Take the finished batch into the statistics."""
        rewards = torch.stack(self.paid)
        overs = torch.stack(self.overs)
        playing, last = ~overs[:-1], overs[1:] & ~overs[:-1]
        self.moments["observation"].update(torch.stack(self.seen), torch.cat([playing[:1], playing]))
        # One extreme episode must not set the units for the rest of the run. So an episode whose return is larger
        # than any before is left out of the means, and its size counts as that of the largest before.
        limit = self.largest_return.where(self.largest_return > 0, torch.inf)
        extreme = (self.return_sizes(rewards, playing, last) > limit).any(0)
        self.moments["reward"].update(rewards, playing & ~last & ~extreme)
        self.moments["last reward"].update(rewards, last & ~extreme)
        sizes = self.return_sizes(rewards, playing, last)  # with the new means
        self.moments["return"].update(sizes.minimum(limit).square(), playing)
        self.largest_return.clamp_(min=sizes.max())

    def describe(self) -> str:
        if self.channel_axis is None:
            seen = f"a vector of {self.obs_shape[0]}"
        else:
            resized = math.prod(self.sides) * self.obs_shape[2] < math.prod(self.task.obs_shape)
            how = f"averaged down from {'×'.join(map(str, self.task.obs_shape))}" if resized else "every value kept"
            seen = f"{self.obs_shape[2]} planes of {self.sides[0]}×{self.sides[1]}, {how}"
        score = 'info["score"]' if isinstance(self.task, Hosted) else "self.score"
        return f"{seen}; the score is the task's {score}, not its return" if self.own_score else seen

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("sizes", "learning", "usual_length", "own_score", "lossy")}
        moments = {name: moments.state for name, moments in self.moments.items()}
        state |= {"layout": (self.channel_axis, self.sides), "largest_return": self.largest_return}
        return state | {"moments": moments}

    def picture(self) -> np.ndarray | None:
        with blamed(self.env):
            return self.task.picture()

    def close(self) -> None:
        self.task.close()


# --------------------------------------------------------------------------------------------------- a task by its name


def task_class(env: str) -> type[Batch]:
    """Import the module that `env` names. Return the class for my_module:MyBatch, or Hosted for a Gymnasium id."""
    module, _, name = env.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with blamed(env), own_randomness(0, CPU):
        found = getattr(importlib.import_module(module), name, None) if module else None
    return found if isinstance(found, type) and issubclass(found, Batch) else Hosted


def sources(env: str) -> list[str]:
    """This file, and my_module's for my_module:MyTask."""
    task_class(env)
    file = getattr(sys.modules.get(env.rpartition(":")[0]), "__file__", None)  # a notebook has none
    return [__file__, file] if file else [__file__]


def make(
    env: str,
    num_envs: int,
    device: torch.device,
    reward_noise: float,
    reward_scale: float | None,
    pairs: Sequence[str],
    gamma: float,
    saved: dict[str, Any],
    num_workers: int,
) -> Batch:
    """The rest of `envs.make`, for a task that is not the paper's."""
    kind: Any = task_class(env)
    if kind is not Hosted and num_workers > 1:
        raise TaskError(f"--num-workers is for Gymnasium tasks; {env} takes --num-threads")
    seed = torch.initial_seed() % 2**32
    with blamed(env), own_randomness(seed, device):
        seed_globals(seed)
        if kind is Hosted:
            task = Hosted(env, num_envs, device, pairs, saved.get("lossy", False), num_workers)
        else:
            task = kind(num_envs, device, **parse_kwargs(pairs, default_arguments(kind)))
    try:
        with blamed(env):
            return Normalized(env, task, gamma, reward_noise, reward_scale, saved)
    except BaseException:
        task.close()
        raise
