"""Small Gymnasium tasks as users write them, sound and faulty. Tests name them as my_tasks:Toy-v0."""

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
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.array([reward]), *rest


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

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        return {"bare reset": obs, "mask": (obs, {"action_mask": obs}), "shape": (obs[0], info)}.get(
            self.how, (obs, info)
        )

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
        return self.place if self.fault == "shape" else (torch.nan if self.fault == "nan" else 1000.0) * there, there

    def observe(self):
        return self.place


for task in (
    Toy,
    Recall,
    Cue,
    LegacySeed,
    SeedsGlobals,
    GlobalDraws,
    Unseeded,
    BoxedReward,
    Scribbler,
    OneSimulator,
    OneWalker,
    OneGenerator,
    Broken,
):
    gym.register(f"{task.__name__}-v0", task)
gym.register("Wrapped-v0", lambda: gym.wrappers.NormalizeObservation(Cue(obs_offset=1000)))
