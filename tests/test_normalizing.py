"""A user's task is learned in the same way whatever its units, and remains the same task."""

import numpy as np
import pytest
import torch
from conftest import CPU, checkpoint, metrics, train

import envs
import hqca
import other_envs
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
    moments, values = other_envs.Moments(3, CPU), 1e9 + torch.randn(5, 7, 4, 2, 3, dtype=torch.float64)
    counted = torch.rand(5, 7, 4) < 0.6
    counted[0] = False
    for batch, mask in zip(values, counted, strict=True):
        moments.update(batch, mask)
    kept = values[counted].reshape(-1, 3).numpy()
    np.testing.assert_allclose(moments.mean - 1e9, kept.mean(0) - 1e9, atol=1e-5)
    np.testing.assert_allclose(moments.variance, kept.var(0), rtol=1e-5)


@pytest.mark.parametrize("task", ["steps=1", "steps=5", "shape=7,7,3"])
@pytest.mark.parametrize(
    "units", ["unit=1e-3", "unit=1e3", "offset=1e9", "obs_unit=1e-6", "obs_unit=10 obs_offset=1e9", "high=3e38"]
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
    assert size(scaled) == pytest.approx(other_envs.RETURN_SIZE, rel=0.5)


def test_where_random_play_runs_out_the_clock_that_pays_nothing_and_only_leaving_early_is_rewarded():
    tasks = envs.make("my_tasks:Leave-v0", 64, CPU, gamma=0.9)
    for env in tasks.task.copies.envs.values():
        env.unwrapped.open = True
    for _ in range(3):
        _, rewards, mask = play(tasks)
    early = mask.sum(0) < 6
    assert not early.all() and torch.equal((rewards > 0).sum(0), early.long()) and (rewards >= 0).all()
    assert size(pg.discounted_returns(rewards, 0.9)[mask].numpy()) == pytest.approx(other_envs.RETURN_SIZE, rel=0.2)


@pytest.mark.parametrize(
    "kwargs",
    [
        "values=1,2 shape=19,19 dtype=uint8",
        "values=0.25,0.75 dtype=int32",
        "values=0.25,0.75 dtype=int32 nested=true",
        "values=1000000001,1000000002",
    ],
)
def test_different_observations_stay_different(kwargs):
    tasks = envs.make("my_tasks:Shown-v0", 16, CPU, env_kwargs=kwargs.split())
    assert tasks.reset()[0].flatten(1).amax(1).unique().diff().tolist() > [0.5]


def test_the_default_flags_learn_to_tell_two_pieces_apart_on_a_large_empty_board(monkeypatch):
    monkeypatch.setattr(pg, "ROWS", 5)
    kwargs = "values=1,2", "shape=19,19", "dtype=uint8"
    folder = pg.train(pg.Args(env="my_tasks:Shown-v0", env_kwargs=kwargs, total_timesteps=3000))
    assert max(row["score"] for row in metrics(folder)) > 0.9


@pytest.mark.parametrize("shape", ["1,", "5,5,1"])
def test_the_first_changes_in_an_observation_that_was_constant_stay_different_and_small(shape):
    constant = "0.1,0.1" if shape == "1," else "0,0"  # a sum of 0.1s is rounded, which must not look like variation
    tasks = envs.make("my_tasks:Shown-v0", 15, CPU, env_kwargs=[f"values={constant}", f"shape={shape}"])
    assert not play(tasks)[0].any()
    for env in tasks.task.copies.envs.values():
        env.unwrapped.values = 10, 20
    low, high = tasks.reset()[0].flatten(1).amax(1).unique()
    assert 0 < low < high < 10


@pytest.mark.parametrize("gamma", [1, 0.8])
@pytest.mark.parametrize("kwargs", ["wage=-1", "wage=0.1", "wage=0 prize=1e-6", "wage=-1e6 prize=3"])
def test_the_first_episodes_of_another_length_keep_their_differences_in_return(kwargs, gamma):
    tasks = envs.make("my_tasks:Leave-v0", 63, CPU, env_kwargs=kwargs.split(), gamma=gamma)
    assert not play(tasks)[1].any()
    for i, env in tasks.task.copies.envs.items():
        env.unwrapped.open, env.unwrapped.length = i % 2 == 0, 6 + i % 3
    _, rewards, mask = play(tasks)
    assert set(mask.sum(0).tolist()) >= {1, 2, 6, 8}
    scaled, own = (pg.discounted_returns(x, gamma)[0] for x in (rewards, torch.stack(tasks.paid)))
    assert np.corrcoef(scaled, own)[0, 1] == pytest.approx(1) and 0.1 < scaled.std() < 10


@pytest.mark.parametrize("reward_scale", [None, 0.5])
@pytest.mark.parametrize("env", ["CartPole-v1", "my_tasks:Cue-v0 steps=5 offset=7 unit=30", "my_tasks:Corridor"])
def test_returns_can_be_turned_back_into_the_tasks_units(env, reward_scale):
    name, *kwargs = env.split()
    tasks = envs.make(name, 16, CPU, 1, 0.5, reward_scale, kwargs, gamma=0.9)
    _, rewards, mask = play(tasks)  # this batch moves the statistics, and must be read with those that it was given
    scaled, own = (pg.discounted_returns(x, 0.9) for x in (rewards, torch.stack(tasks.paid)))
    torch.testing.assert_close(tasks.in_own_units(scaled)[mask], own[mask], rtol=0, atol=1e-3)
    assert torch.equal(tasks.in_own_units(scaled.unsqueeze(-1).repeat(1, 1, 3))[..., 2], tasks.in_own_units(scaled))


def test_a_rare_large_reward_does_not_stop_the_rest_from_being_learned(monkeypatch):
    monkeypatch.setattr(pg, "ROWS", 5)
    settings = {"hidden_size": 16, "num_envs": 32, "learning_rate": 2e-3, "total_timesteps": 4e4}
    folder = train(pg, env="my_tasks:Jackpot-v0", explore_steps=2e3, **settings)
    assert metrics(folder)[-1]["score"] > 0.9


@pytest.mark.parametrize("resumed", [False, True])
def test_one_extreme_episode_barely_changes_the_scale_but_a_second_sets_it(resumed):
    tasks = envs.make("my_tasks:Cue-v0", 1000, CPU)
    usual = play(tasks)[1].std()
    spreads = []
    for _ in range(2):
        if resumed:
            tasks = envs.make("my_tasks:Cue-v0", 1000, CPU, saved=tasks.state_dict())
        first = tasks.task.copies.envs[0].unwrapped
        first.offset = -1e4
        play(tasks)
        first.offset = 0
        spreads.append(play(tasks)[1].std() / usual)
    assert spreads[0] == pytest.approx(1, rel=0.1) and spreads[1] < 0.01


def test_learning_goes_on_after_one_extreme_episode():
    args = pg.Args(env="my_tasks:Cue-v0", env_kwargs=["steps=5"], hidden_size=32, learning_rate=2e-3, device="cpu")
    agent, tasks = pg.build(args, {})
    optimizer = pg.make_optimizer(agent, args)
    for batch in range(100):
        tasks.task.copies.envs[0].unwrapped.offset = -1e4 * (batch == 0)
        score = pg.update(agent, tasks, optimizer, args)["score"]
    assert score > 0.9


def test_a_rare_reward_is_not_inflated():
    tasks = envs.make("FrozenLake-v1", 500, CPU)
    play(tasks)
    rewards = play(tasks)[1]
    assert 0 < tasks.score.mean() < 0.03 and rewards.max() == pytest.approx(other_envs.RETURN_SIZE, rel=0.05)


def test_a_time_limit_that_is_never_reached_changes_nothing():
    assert metrics(train(pg, env="CartPole-v1", env_kwargs=["max_episode_steps=100000"])) == metrics(
        train(pg, env="CartPole-v1")
    )


def test_a_loaded_agent_gets_the_statistics_that_it_was_trained_with():
    folder = train(pg, env="my_tasks:Cue-v0", env_kwargs=["obs_offset=1000"], total_timesteps=100)
    _, tasks = pg.build(pg.Args(**checkpoint(folder)["args"], device="cpu"), checkpoint(folder))
    count, mean, _ = tasks.moments["observation"].state
    assert count.tolist() == [204, 204] and mean.tolist() == pytest.approx([1000.5, 1000.5], abs=0.1)
