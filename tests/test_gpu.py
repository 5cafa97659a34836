"""The CUDA path. `python benchmark/speed.py --gpu` runs these and then the GPU benchmark."""

import pytest
import torch
from conftest import metrics

import hqca

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
BATCH = 60 * 32


def train(script, **settings):
    return script.train(script.Args(**{"device": "cuda", "hidden_size": 32, "num_envs": 32} | settings))


def assert_close(folder, other):
    for row, expected in zip(metrics(folder), metrics(other), strict=True):
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(("env", "optimizer"), [("hvktd", "adam"), ("rktd", "rmsprop"), ("combinatorial", "adam")])
def test_the_graph_equals_eager(script, env, optimizer):
    settings = {"env": env, "optimizer": optimizer, "total_timesteps": 14 * BATCH}
    settings |= {"explore_coef": 0.1, "explore_steps": 14 * BATCH}  # a replay must see the cost fall
    assert_close(train(script, **settings), train(script, cuda_graph=False, **settings))


def test_every_replay_draws_fresh_random_numbers():
    rows = metrics(train(hqca, learning_rate=0, total_timesteps=12 * BATCH))
    assert len({row["episodic_return"] for row in rows}) == 12  # the task's noise
    rows = metrics(train(hqca, learning_rate=0, noise_scale=0, total_timesteps=12 * BATCH))
    assert len({row["value_loss"] for row in rows}) == 12  # the layouts and actions


def test_a_captured_run_resumes(script):
    folder = train(script, total_timesteps=6 * BATCH)
    script.train(script.Args(run_dir=str(folder), resume=True, total_timesteps=12 * BATCH))
    assert_close(folder, train(script, total_timesteps=12 * BATCH))


def test_a_run_moves_between_the_gpu_and_the_cpu():
    folder = train(hqca, total_timesteps=5 * BATCH)
    for batches, device in ((10, "cpu"), (15, "cuda")):
        hqca.train(hqca.Args(run_dir=str(folder), resume=True, device=device, total_timesteps=batches * BATCH))
    assert len({row["episodic_return"] for row in metrics(folder)}) == 15


def test_the_graph_learns_key_to_door_without_noise(script):
    settings = {"env_kwargs": ("phases=10,1,5",), "num_envs": 256, "learning_rate": 3e-3, "total_timesteps": 2e6}
    settings |= {"optimizer": "adam", "layer_norm": True}
    assert metrics(train(script, noise_scale=0, **settings))[-1]["score"] > 0.6


def test_a_gymnasium_task_runs_uncaptured_without_being_told():
    assert metrics(train(hqca, env="CartPole-v1", total_timesteps=5000))[-1]["global_step"] >= 5000


def test_a_users_batch_is_captured_and_equals_eager():
    settings = {"env": "my_tasks:Corridor", "total_timesteps": 2000}
    assert_close(train(hqca, **settings), train(hqca, cuda_graph=False, **settings))
