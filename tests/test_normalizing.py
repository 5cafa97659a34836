"""A user's task is learned in the same way whatever its units, and remains the same task."""

import numpy as np
import pytest
import torch
from conftest import CPU, checkpoint, metrics, train

import envs
import hqca
import pg


def play(tasks):
    """One batch of random play: observations, rewards and the mask."""
    observations, rewards, mask = [tasks.reset()[0]], [], [torch.ones(tasks.num_envs, dtype=torch.bool)]
    while not tasks.finished:
        obs, reward, over, *_ = tasks.step(torch.randint(tasks.num_actions, (tasks.num_envs,)))
        observations.append(obs)
        rewards.append(reward)
        mask.append(~over)
    return torch.stack(observations), torch.stack(rewards), torch.stack(mask[:-1])


def size(returns):
    return np.sqrt(np.mean(returns**4) / np.mean(returns**2))


def test_running_moments_equal_numpys_over_the_values_that_count():
    moments, values = envs.Moments(3, CPU), 1e9 + torch.randn(5, 7, 4, 2, 3, dtype=torch.float64)
    counted = torch.rand(5, 7, 4) < 0.6
    counted[0] = False
    for batch, mask in zip(values, counted, strict=True):
        moments.update(batch, mask)
    kept = values[counted].reshape(-1, 3).numpy()
    np.testing.assert_allclose(moments.mean - 1e9, kept.mean(0) - 1e9, atol=1e-5)
    np.testing.assert_allclose(moments.variance, kept.var(0), rtol=1e-5)


@pytest.mark.parametrize("task", ["steps=1", "steps=5", "shape=7,7,3"])
@pytest.mark.parametrize(
    "units", ["unit=1e-3", "unit=1e3", "offset=1000", "obs_unit=1e-6", "obs_unit=10 obs_offset=1000", "high=3e38"]
)
def test_what_the_agent_gets_does_not_depend_on_units_offsets_or_bounds(task, units):
    def second_batch(*kwargs):
        torch.manual_seed(0)
        tasks = envs.make("my_tasks:Cue-v0", 16, CPU, env_kwargs=kwargs, gamma=0.9999)
        play(tasks)
        return play(tasks)

    expected = second_batch(task)
    assert expected[0].std() > 0.5 and expected[1].std() > 0.5
    torch.testing.assert_close(second_batch(task, *units.split()), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kwargs", ["unit=1e3 offset=-1e4 obs_unit=10 obs_offset=1000", "unit=1e-3 shape=8,8,111"])
@pytest.mark.parametrize("script", [pg, hqca])
def test_the_default_flags_learn_a_task_in_awkward_units(script, kwargs, monkeypatch):
    monkeypatch.setattr(script, "ROWS", 5)
    folder = script.train(script.Args(env="my_tasks:Cue-v0", env_kwargs=kwargs.split(), total_timesteps=1500))
    assert metrics(folder)[-1]["score"] > 0.95


@pytest.mark.parametrize("gamma", [1, 0.8])
def test_where_lengths_differ_every_return_loses_one_constant_so_staying_alive_still_pays(gamma):
    tasks = envs.make("CartPole-v1", 16, CPU, gamma=gamma)
    play(tasks)
    tasks.learning = False
    _, rewards, mask = play(tasks)
    scaled, own = (pg.discounted_returns(x, gamma)[mask].numpy() for x in (rewards, mask.float()))
    (slope, _), residual, *_ = np.polyfit(own, scaled, 1, full=True)
    assert slope > 0 and residual < 1e-6
    assert size(scaled) == pytest.approx(envs.RETURN_SIZE, rel=0.5)


def test_the_size_of_returns_starts_afresh_when_the_first_episode_ends_early():
    tasks = envs.make("my_tasks:Toy-v0", 16, CPU, env_kwargs=["fault=endless", "max_episode_steps=6"])
    for _ in range(50):
        play(tasks)
    assert not play(tasks)[1].any()
    for env in tasks.task.copies:
        env.unwrapped.fault = None
    play(tasks)
    _, rewards, mask = play(tasks)
    assert size(pg.discounted_returns(rewards, 1)[mask].numpy()) == pytest.approx(envs.RETURN_SIZE, rel=0.5)


def test_a_rare_reward_is_not_inflated():
    tasks = envs.make("FrozenLake-v1", 500, CPU)
    play(tasks)
    rewards = play(tasks)[1]
    assert 0 < tasks.score.mean() < 0.03 and rewards.max() == pytest.approx(envs.RETURN_SIZE, rel=0.05)


def test_a_time_limit_that_is_never_reached_changes_nothing():
    assert metrics(train(pg, env="CartPole-v1", env_kwargs=["max_episode_steps=100000"])) == metrics(
        train(pg, env="CartPole-v1")
    )


def test_a_loaded_agent_gets_the_statistics_that_it_was_trained_with():
    folder = train(pg, env="my_tasks:Cue-v0", env_kwargs=["obs_offset=1000"], total_timesteps=100)
    _, tasks = pg.build(pg.Args(run_dir=folder, resume=True, device="cpu"), checkpoint(folder))
    count, mean, _ = tasks.moments["observation"].state
    assert count.tolist() == [204, 204] and mean.tolist() == pytest.approx([1000.5, 1000.5], abs=0.1)
