"""A small task in which luck is much larger than skill. It is not in the paper: --env benchmark.lottery:Lottery-v0.

An episode has one step. The agent sees one of eight signs, each of which has one right action among four. The right
action pays 1, and a coin flip adds or takes away `stake`, whatever the agent did. The score is the share of right
actions, which is 0.25 for a random policy.
"""

from typing import Any

import gymnasium as gym


class Lottery(gym.Env):
    def __init__(self, stake: float = 20, gaussian: bool = False) -> None:
        self.observation_space, self.action_space = gym.spaces.Discrete(8), gym.spaces.Discrete(4)
        self.stake, self.gaussian = stake, gaussian  # with `gaussian`, N(0, stake²) replaces the coin flip

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(8))
        return self.sign, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, float]]:
        right, draw = float(action == self.sign % 4), self.np_random.normal()
        noise = self.stake * (draw if self.gaussian else 1 if draw > 0 else -1)
        return self.sign, right + noise, True, False, {"score": right, "noise": noise}


gym.register("Lottery-v0", f"{__name__}:Lottery")
