"""The CUDA path. `python benchmark/studies/speed.py --gpu` runs these and then the GPU benchmark."""

from unittest import mock

import pytest
import torch
from conftest import metrics

import envs
import hqca

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
BATCH = 60 * 32


def train(script, **settings):
    return script.train(script.Args(**{"device": "cuda", "hidden_size": 32, "num_envs": 32} | settings))


def assert_close(folder, other):
    for row, expected in zip(metrics(folder), metrics(other), strict=True):
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-4)


def assert_captured_and_equal_to_eager(script, **settings):
    with mock.patch.object(script, "update", wraps=script.update) as update:
        captured = train(script, **settings)
    assert update.call_count == 4 < len(metrics(captured))  # three to warm up and one to record; the rest are replays
    assert_close(captured, train(script, cuda_graph=False, **settings))


@pytest.mark.parametrize(("env", "optimizer"), [("hvktd", "adam"), ("rktd", "rmsprop"), ("combinatorial", "adam")])
def test_the_graph_equals_eager(script, env, optimizer):
    settings = {"env": env, "optimizer": optimizer, "total_timesteps": 14 * BATCH}
    settings |= {"explore_coef": 0.1, "explore_steps": 14 * BATCH}  # a replay must see the cost fall
    assert_captured_and_equal_to_eager(script, **settings)


def test_a_seed_repeats_exactly_at_the_default_size():
    settings = {"hidden_size": 128, "num_envs": 256, "total_timesteps": 10 * 60 * 256}
    assert metrics(train(hqca, **settings)) == metrics(train(hqca, **settings))


@pytest.mark.parametrize("env", envs.TASKS)
def test_a_task_and_a_gradient_are_the_cpus_given_the_same_random_numbers(script, env, monkeypatch):
    """The rules and the maths are tested on the CPU, and this carries those tests over."""
    rand, randn = torch.rand, torch.randn
    monkeypatch.setattr(torch, "rand", lambda *shape, generator, device: rand(*shape).to(device))
    monkeypatch.setattr(torch, "randn", lambda *shape, generator, device: randn(*shape).to(device))
    monkeypatch.setattr(torch, "rand_like", lambda like: rand(like.shape).to(like))
    played, gradients = [], []
    for device in ("cpu", "cuda"):
        args = script.Args(env=env, device=device, num_envs=8)
        agent, tasks = script.build(args, {})
        for weight in agent.parameters():
            weight.data += 0.02 * randn(weight.shape).to(device)  # so that no zero hides a gradient
        episodes = script.rollout(agent, tasks)
        script.compute_loss(agent, episodes, args)[0].backward()
        played.append((episodes.actions, episodes.rewards, tasks.board))
        gradients.append({name: weight.grad.cpu() for name, weight in agent.named_parameters()})
    torch.testing.assert_close(*played, check_device=False)
    errors = {name: float((gradients[1][name] - grad).norm() / grad.norm()) for name, grad in gradients[0].items()}
    assert all(error < 0.01 for error in errors.values()), errors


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
    assert_captured_and_equal_to_eager(hqca, env="my_tasks:Corridor", total_timesteps=2000)
