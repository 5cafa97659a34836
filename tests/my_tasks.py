"""Small Gymnasium tasks as users write them, sound and faulty. Tests name them as my_tasks:Toy-v0."""

import multiprocessing
import os

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import envs

SPACES = {
    "vector": spaces.Box(-np.inf, np.inf, (3,)),
    "scalar": spaces.Box(0, 1, ()),
    "matrix": spaces.Box(-1, 1, (2, 3)),
    "discrete": spaces.Discrete(5, start=2),
    "multi": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "binary": spaces.MultiBinary(2),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    "dict": spaces.Dict(a=spaces.Discrete(3), b=spaces.Dict(c=spaces.Box(0, 255, (4, 4, 3), np.uint8))),
    "image": spaces.Box(0, 255, (7, 9, 3), np.uint8),
    "tiny": spaces.Box(0, 255, (2, 2, 3), np.uint8),
    "large": spaces.Box(0, 255, (210, 160, 3), np.uint8),
    "grey": spaces.Box(0, 255, (8, 6), np.uint8),
    "first": spaces.Box(0, 255, (3, 7, 9), np.uint8),
    "planes": spaces.Box(0, 1, (8, 8, 30)),
    "unbounded": spaces.Box(-np.inf, np.inf, (6, 6, 2)),
    "board": spaces.Box(0, 9, (40, 40, 3), np.uint8),
    "field": spaces.Box(0, 255, (40, 50, 1)),
    "frames": spaces.Box(0, 255, (4, 84, 84), np.uint8),
    "either": spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (3,))]),
    "pair": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]),
    "named": spaces.Dict(move=spaces.Discrete(3), fire=spaces.Discrete(2)),
    "whole": spaces.Box(-1, 1, (2,), int),
    "huge": spaces.Discrete(10**6),
    "text": spaces.Text(5),
}


class Toy(gym.Env):
    """Pays 1 a step for 1 to `longest` steps, and objects to a step after the end or an action outside its space."""

    def __init__(self, obs="vector", actions="discrete", longest=6, fault=None):
        self.observation_space, self.action_space = SPACES[obs], SPACES[actions]
        self.longest, self.fault = longest, fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length = self.np_random.integers(1, self.longest + 1)
        self.observation_space.seed(int(self.np_random.integers(2**32)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.left > 0 and action in self.action_space
        self.left -= self.fault != "endless"
        obs = np.full(3, np.nan) if self.fault == "observation" else self.observation_space.sample()
        return obs, np.nan if self.fault == "reward" else 1.0, self.left == 0, False, {}


class Recall(gym.Env):
    """Shows a cue, hides it, and pays 1 for repeating it: without memory the best score is 0.5."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        return 2, float(self.t == 2 and action == self.cue), self.t == 2, False, {}


class Cue(gym.Env):
    """Each of `steps` steps shows a cue, and pays for the action that names it. The score is the share of those."""

    action_space = spaces.Discrete(2)

    def __init__(self, steps=1, unit=1, offset=0, obs_unit=1, obs_offset=0, shape=(2,), high=np.inf):
        self.observation_space = spaces.Box(-high, high, shape, np.float64)
        self.steps, self.unit, self.offset, self.obs_unit, self.obs_offset = steps, unit, offset, obs_unit, obs_offset

    def show(self):
        self.cue = self.draw()
        obs = np.zeros(self.observation_space.shape)
        obs.flat[obs.size // 2 - self.cue] = 1
        return self.obs_offset + self.obs_unit * obs

    def draw(self):
        return int(self.np_random.integers(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.marks = []
        return self.show(), {}

    def step(self, action):
        self.marks.append(float(action == self.cue))
        reward = self.offset + self.unit * self.marks[-1]
        return self.show(), reward, len(self.marks) == self.steps, False, {"score": np.mean(self.marks)}


class LegacySeed(Cue):
    def reset(self, *, seed=None, options=None):
        np.random.RandomState(seed)  # refuses more than 32 bits
        return super().reset(seed=seed)


class SeedsGlobals(Cue):
    def __init__(self):
        super().__init__()
        torch.manual_seed(7)

    def show(self):
        torch.manual_seed(7)
        np.random.seed(7)
        return super().show()


class GlobalDraws(Cue):
    def draw(self):
        return (np.random.randint(2) + int(torch.randint(2, ()))) % 2


class Unseeded(Cue):
    def draw(self):
        return int(np.random.default_rng().integers(2))


class BoxedReward(Cue):
    box = staticmethod(np.array)

    def step(self, action):
        obs, reward, *ends, info = super().step(action)
        return obs, self.box([reward]), *ends, {"score": self.box([info["score"]])}


class TensorReward(BoxedReward):
    box = staticmethod(torch.tensor)


class Differentiates(Cue):
    """It uses autograd and a float32 matrix product, as a task with a model inside it would."""

    def step(self, action):
        weight = torch.ones(1, 1, requires_grad=True)
        product = weight @ weight
        product.backward()
        assert product.dtype == torch.float32
        return super().step(action)


class Shown(Cue):
    """Shows `values[cue]` in one cell of an array of zeros. The space's dtype need not be able to hold that value."""

    def __init__(self, values, shape=(1,), dtype="float32", nested=False):
        super().__init__()
        self.values, self.shape, self.nested = values, shape, nested
        box = spaces.Box(0, 2, shape, dtype)
        self.observation_space = spaces.Dict(part=spaces.Tuple([box])) if nested else box

    def show(self):
        self.cue = self.draw()
        obs = np.zeros(self.shape)
        obs.flat[obs.size // 2] = self.values[self.cue]
        return {"part": (obs,)} if self.nested else obs


class Jackpot(Cue):
    """One episode in a hundred shows that it will pay 1000 more, whatever the action."""

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.offset = 1000 * (self.np_random.random() < 0.01)
        return np.array([obs[0], self.offset]), info


class Leave(gym.Env):
    """Each step pays `wage`, and action 1 ends the episode once the door is `open`. Otherwise it lasts 6 steps."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, wage=-1, prize=0):
        self.wage, self.prize, self.open, self.length = wage, prize, False, 6

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        left = self.open and action == 1
        return 0, self.wage + self.prize * self.t * left, left, self.t == self.length, {}


class Shelf(Cue):
    """Sells all that is in the list that it was given, which it refills at each reset."""

    def __init__(self, shelf):
        super().__init__()
        self.shelf = shelf

    def reset(self, *, seed=None, options=None):
        self.shelf[0] = 3
        return super().reset(seed=seed)

    def step(self, action):
        sold, self.shelf[0] = self.shelf[0], 0
        return self.show(), sold, True, False, {}


class Samples(Cue):
    """Reports draws from each of its spaces and from its own generator."""

    goals = spaces.Discrete(1000)

    def __init__(self):
        super().__init__()
        self.action_space, self.winds = spaces.Discrete(1000), spaces.Discrete(1000)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        draws = {name: getattr(self, name).sample() for name in ("action_space", "winds", "goals")}
        return np.zeros(2), draws | {"own": self.np_random.integers(1000)}

    def step(self, action):
        return np.zeros(2), 0, True, False, {}


class Switches(Cue):
    """Keeps its arguments."""

    def __init__(self, windy=True, mode="on", **more):
        super().__init__()
        self.given = {"windy": windy, "mode": mode} | more


class InheritedSwitches(Switches):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


class Reports(Toy):
    """Its info has a flag at the reset, a number at each step, a number at the end, and values that are not numbers."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"long": self.length > 3}

    def step(self, action):
        *result, _ = super().step(action)
        info = {"left": self.left, "name": "7", "path": [1, 2], "ragged": [1, [2]], "nothing": None}
        return *result, info | ({"length": torch.tensor(self.length)} if self.left == 0 else {})


class Parent(Cue):
    """Runs a process of its own, as a task with a simulator behind it would."""

    def __init__(self):
        super().__init__()
        child = multiprocessing.get_context("fork").Process(target=os.getpid)
        child.start()
        child.join()


class Toll(gym.RewardWrapper):
    """It reads its task's spec, which Gymnasium's wrappers then keep, so its own spec names the bare task."""

    def reward(self, reward):
        return -100 / self.spec.max_episode_steps


def tolled():
    env = Toll(gym.make("CartPole-v1"))
    assert env.spec.id == "CartPole-v1"
    return env


class Scribbler(Cue):
    action_space = spaces.MultiDiscrete([2])

    def step(self, action):
        chosen, action[0] = action[0], 0
        return super().step(chosen)


class OneSimulator(Cue):
    simulator = type("Simulator", (), {})
    cue = property(lambda self: self.simulator.cue, lambda self, cue: setattr(self.simulator, "cue", cue))


class OneWalker(Cue):
    """Its start is fixed, and its place belongs to the class."""

    def reset(self, *, seed=None, options=None):
        OneWalker.place = 0
        return np.zeros(2), {}

    def step(self, action):
        OneWalker.place += action
        return np.full(2, OneWalker.place), 0, True, False, {}


class OneGenerator(Cue):
    """Its copies share their luck and nothing else."""

    def reset(self, *, seed=None, options=None):
        OneGenerator.generator = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def draw(self):
        return int(self.generator.integers(2))


class Broken(Cue):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "range":
            self.observation_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        obs, info = (-1, {}) if self.how == "range" else super().reset(seed=seed)
        faults = {"bare reset": obs, "mask": (obs, {"action_mask": obs}), "shape": (np.zeros(3), info)}
        return faults.get(self.how, (obs, info))

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.how in ("raises", "mask"):
            raise ZeroDivisionError("oh dear")
        return (obs, reward, *rest[1:]) if self.how == "old step" else (obs, [reward, reward], *rest)


class Corridor(envs.Batch):
    """Walk right to a goal that pays 1000. It goes on paying, and edits its actions and its observation in place."""

    horizon = 6
    on_device = True

    def __init__(self, num_envs, device, goal=3, fault=None):
        super().__init__(num_envs, device, obs_shape=(1,), num_actions=2)
        self.goal, self.fault = goal, fault

    def begin(self):
        self.place = torch.zeros(self.num_envs, 1, device=self.device)

    def advance(self, actions):
        self.place += actions.mul_(2).sub_(1).unsqueeze(1)
        there = self.place[:, 0] >= self.goal
        self.info = {"place": self.place[:, 0]}
        return self.place if self.fault == "shape" else (torch.nan if self.fault == "nan" else 1000.0) * there, there

    def observe(self):
        return self.place


class NumpyCoins(envs.Batch):
    """A Batch that draws with NumPy, and so does not say that a CUDA graph may capture it."""

    horizon = 1

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, obs_shape=(1,), num_actions=2)

    def begin(self):
        self.coins = self.tensor(np.random.randint(2, size=self.num_envs))

    def advance(self, actions):
        return actions == self.coins, torch.ones_like(actions)

    def observe(self):
        return self.coins.unsqueeze(1)


for name, task in list(globals().items()):
    if isinstance(task, type) and issubclass(task, gym.Env) and task is not Toll:
        gym.register(f"{name}-v0", task)
gym.register("Tolled-v0", tolled)
gym.register("Wrapped-v0", lambda: gym.wrappers.NormalizeObservation(Cue(obs_offset=1000)))
