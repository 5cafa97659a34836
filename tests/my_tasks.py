"""Small Gymnasium tasks as users write them, sound and faulty. Tests name them as my_tasks:Toy-v0."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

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


gym.register("Toy-v0", Toy)
gym.register("Recall-v0", Recall)
