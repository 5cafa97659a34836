"""Users' own tasks, and the faults that such tasks are known for."""

import numpy as np
import pytest
import torch
from conftest import CPU, metrics
from my_tasks import SPACES

import envs
import hqca

TOY = "my_tasks:Toy-v0"


def train(*kwargs, env=TOY, **settings):
    settings = {"num_envs": 4, "hidden_size": 8, "total_timesteps": 30, "device": "cpu"} | settings
    return metrics(hqca.train(hqca.Args(env=env, env_kwargs=kwargs, **settings)))


@pytest.mark.parametrize(
    ("obs", "shape"),
    {
        "vector": (3,), "scalar": (1,), "matrix": (6,), "discrete": (5,), "multi": (5,), "tuple": (5,), "dict": (51,),
        "image": (7, 9, 3), "first": (7, 9, 3), "tiny": (5, 5, 3), "grey": (8, 6, 1), "large": (21, 21, 3),
    }.items(),
)  # fmt: skip
def test_every_kind_of_observation_trains(obs, shape):
    tasks = envs.make(TOY, 2, CPU, env_kwargs=[f"obs={obs}"])
    assert tasks.reset()[0].shape == (2, *shape)
    assert train(f"obs={obs}")[-1]["global_step"] >= 30


def test_an_image_gives_the_same_input_with_its_channels_first_or_last():
    image = np.random.default_rng(0).integers(256, size=(2, 7, 9, 3)).astype(np.float32)
    expected = torch.from_numpy(image) / 127.5 - 1
    torch.testing.assert_close(envs.network_input(image, SPACES["image"]), expected)
    torch.testing.assert_close(envs.network_input(image.transpose(0, 3, 1, 2), SPACES["first"]), expected)


@pytest.mark.parametrize(("actions", "count"), [("discrete", 5), ("multi", 6), ("binary", 4)])
def test_every_discrete_action_can_be_taken(actions, count):
    listed = envs.action_list(SPACES[actions])
    assert len(set(map(str, listed))) == count and all(action in SPACES[actions] for action in listed)


def test_an_episode_is_its_own_steps_and_no_more(build):
    agent, tasks, _ = build(hqca, env=TOY, env_kwargs=["longest=4"], num_envs=32)
    episodes = hqca.rollout(agent, tasks)
    lengths = [env.unwrapped.length for env in tasks.copies]
    assert len(set(lengths)) > 1
    assert episodes.mask.sum(0).tolist() == episodes.rewards.sum(0).tolist() == tasks.score.tolist() == lengths


def test_the_step_count_leaves_out_padding():
    rows = train(total_timesteps=100)  # a row a batch, and every real step pays 1
    assert [row["global_step"] for row in rows] == pytest.approx(np.cumsum([4 * row["score"] for row in rows]))


def test_a_time_limit_is_the_end():
    assert {row["score"] for row in train("fault=endless", "max_episode_steps=7")} == {7}


@pytest.mark.parametrize(
    ("env", "scale"), [("CartPole-v1", 2.5 / 500), ("MountainCar-v0", 2.5 / 200), ("FrozenLake-v1", 1)]
)
def test_steady_rewards_are_scaled_for_learning_and_logged_as_the_task_gave_them(env, scale):
    assert envs.make(env, 1, CPU).reward_scale == scale
    row = train(env=env)[0]
    assert row["episodic_return"] == pytest.approx(row["score"])


def test_a_task_can_report_its_own_score_and_noise():
    tasks = envs.make("benchmark.lottery:Lottery-v0", 400, CPU)
    signs = tasks.reset()[0].argmax(1)
    _, reward, _, _, info = tasks.step(torch.zeros(400, dtype=torch.long))
    assert torch.equal(info["score"], (signs % 4 == 0).float()) and torch.equal(reward, info["score"] + info["noise"])
    assert info["noise"].unique().tolist() == [-20, 20] and info["noise"].mean().abs() < 3


def test_a_reward_scale_that_is_given_is_used():
    tasks = envs.make("CartPole-v1", 1, CPU, reward_scale=3)
    tasks.reset()
    assert tasks.step(torch.tensor([0]))[1] == 3


def test_added_noise_is_in_the_reward_and_not_in_the_score():
    tasks = envs.make(TOY, 2000, CPU, reward_noise=3, env_kwargs=["longest=1"])
    tasks.reset()
    _, reward, _, _, info = tasks.step(torch.zeros(2000, dtype=torch.long))
    assert (info["score"] == 1).all() and torch.equal(reward, 1 + info["noise"])
    assert reward.std() == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(
    ("env", "kwargs", "cause"),
    [
        (TOY, ["fault=endless"], "did not end in 2000 steps.*max_episode_steps"),
        (TOY, ["fault=reward"], "NaN or infinite reward"),
        (TOY, ["fault=observation"], "NaN or infinite observation"),
        (TOY, ["obs=text"], "observations must be numbers"),
        (TOY, ["colour=red"], "unexpected keyword argument 'colour'"),
        (TOY, ["longest"], "name=value"),
        ("Pendulum-v1", [], "actions must be discrete"),
        ("nowhere:Toy-v0", [], "No module named 'nowhere'"),
        ("rktd", ["phases=1,2"], "phases must be three"),
    ],
)
def test_a_faulty_task_is_refused_by_name_before_anything_is_written(env, kwargs, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        train(*kwargs, env=env)
    assert not list(tmp_path.iterdir())


def test_no_two_copies_seeds_or_batches_start_alike():
    starts = []
    for seed in range(1, 5):
        torch.manual_seed(seed)
        tasks = envs.make("CartPole-v1", 8, CPU)
        starts += [tasks.reset()[0], tasks.reset()[0]]
    assert len(torch.cat(starts).unique(dim=0)) == 64


def test_keyword_arguments_are_read_as_people_type_them():
    typed = ["a=false", "b=True", "c=8x8", "d=0.5", "e=1,2", "f=none", "g=x=y", "h = 3", "i='7'"]
    expected = {"a": False, "b": True, "c": "8x8", "d": 0.5, "e": (1, 2), "f": None, "g": "x=y", "h": 3, "i": "7"}
    assert envs.parse_kwargs(typed) == expected


def test_minigrid_trains_without_its_mission_string():
    with pytest.warns(UserWarning, match="does not see mission"):
        assert train(env="minigrid:MiniGrid-Empty-5x5-v0")[-1]["global_step"] >= 30


def test_every_script_learns_a_task_that_needs_memory(script):
    settings = {"num_envs": 32, "hidden_size": 16, "total_timesteps": 1e4, "learning_rate": 3e-3, "device": "cpu"}
    rows = metrics(script.train(script.Args(env="my_tasks:Recall-v0", **settings)))
    first, last = (np.mean([row["score"] for row in part]) for part in (rows[:5], rows[-10:]))
    assert first < 0.65 and last > 0.9
