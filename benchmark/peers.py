"""Two recurrent peers on RKTD, for speed.py: pg.py's network, its batch, and one gradient pass for each batch.

Both step our batched task, which is far faster than the one-copy environments that they would run by default, and both
use torch's Conv2d, as their docs do. Each function returns one training iteration.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch_ac
from gymnasium import spaces
from programs import envs, script
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

STEPS, FEATURES = 60, 5 * 5 * 3 + 1  # an episode; the view and the previous reward


class Tasks(VecEnv):
    """RKTD with autoreset and NumPy arrays; the previous reward is the observation's last entry."""

    def __init__(self, num_envs: int) -> None:
        self.batch = envs.make("rktd", num_envs, torch.device("cpu"))
        super().__init__(num_envs, spaces.Box(-np.inf, np.inf, (FEATURES,)), spaces.Discrete(4))

    def reset(self) -> np.ndarray:
        return nn.functional.pad(self.batch.reset()[0].flatten(1), (0, 1)).numpy()

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = torch.from_numpy(actions)

    def step_wait(self) -> Any:
        obs, reward, over, _, _ = self.batch.step(self.actions)
        flat = self.reset() if self.batch.finished else torch.cat([obs.flatten(1), reward.unsqueeze(1)], 1).numpy()
        return flat, reward.numpy(), over.numpy(), [{}] * self.num_envs

    def unset(self, *args: Any, **kwargs: Any) -> Any:
        """The copies have no attributes, methods or wrappers of their own."""
        return [None] * self.num_envs

    close = get_attr = set_attr = env_method = env_is_wrapped = unset


class Encoder(BaseFeaturesExtractor):
    def __init__(self, space: Any, width: int) -> None:
        super().__init__(space, width + 1)
        cnn = nn.Conv2d(3, width // 8, 3), nn.ReLU(), nn.Conv2d(width // 8, width // 4, 3), nn.ReLU(), nn.Flatten()
        self.layers = nn.Sequential(*cnn, nn.Linear(width // 4, width), nn.ReLU())

    def forward(self, obs: Tensor) -> Tensor:
        return torch.cat([self.layers(obs[:, :-1].reshape(-1, 5, 5, 3).permute(0, 3, 1, 2)), obs[:, -1:]], 1)


def recurrent_ppo(num_envs: int, width: int) -> Callable[[], Any]:
    """It cannot share an MLP between policy and value, so its value is linear in the LSTM's output: the same work."""
    policy = {
        "features_extractor_class": Encoder,
        "features_extractor_kwargs": {"width": width},
        "lstm_hidden_size": width,
        "shared_lstm": True,
        "enable_critic_lstm": False,
        "net_arch": {"pi": [2 * width, 2 * width], "vf": []},
        "activation_fn": nn.ReLU,
    }
    batch: dict[str, Any] = {"n_steps": STEPS, "batch_size": STEPS * num_envs, "n_epochs": 1}
    model = RecurrentPPO("MlpLstmPolicy", Tasks(num_envs), policy_kwargs=policy, device="cpu", **batch)
    return lambda: model.learn(STEPS * num_envs, reset_num_timesteps=False)


class ActorCritic(nn.Module, torch_ac.RecurrentACModel):
    def __init__(self, width: int) -> None:
        super().__init__()
        pg = script("pg")
        self.width, self.agent = width, pg.Agent((5, 5, 3), 4, pg.Args(hidden_size=width))
        self.agent.encoder = Encoder(None, width)

    @property
    def memory_size(self) -> int:
        return 2 * self.width

    def forward(self, obs: Tensor, memory: Tensor) -> Any:
        state, cell = self.agent.lstm(self.agent.encoder(obs), memory.chunk(2, 1))
        features = self.agent.torso(state)
        policy = torch.distributions.Categorical(logits=self.agent.policy(features), validate_args=False)
        return policy, self.agent.value(features).squeeze(1), torch.cat([state, cell], 1)


def torch_ac_a2c(num_envs: int, width: int) -> Callable[[], Any]:
    """torch-ac starts a process for each copy, which one thread rules out; it gets the whole batch in their place."""
    tasks = Tasks(num_envs)

    def step(actions: np.ndarray) -> Any:
        obs, reward, over, infos = tasks.step(actions)
        return obs, reward, over.tolist(), [False] * num_envs, infos

    def stack(obs: Any, device: Any) -> Tensor:
        return torch.from_numpy(np.asarray(obs))

    with mock.patch("torch_ac.algos.base.ParallelEnv", lambda _: SimpleNamespace(reset=tasks.reset, step=step)):
        a2c = torch_ac.A2CAlgo(
            [None] * num_envs, ActorCritic(width), "cpu", STEPS, recurrence=STEPS, preprocess_obss=stack
        )
    return lambda: a2c.update_parameters(a2c.collect_experiences()[0])
