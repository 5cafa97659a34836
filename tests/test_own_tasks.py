"""Users' own tasks, and the faults that such tasks are known for."""

from types import SimpleNamespace

import conftest
import numpy as np
import pytest
import torch
from conftest import CPU, metrics
from my_tasks import SPACES

import envs
import hqca
import pg

TOY = "my_tasks:Toy-v0"


def train(*kwargs, env=TOY, **settings):
    return metrics(
        conftest.train(hqca, env=env, env_kwargs=kwargs, **{"num_envs": 4, "total_timesteps": 30} | settings)
    )


def free_memory(monkeypatch, count):
    monkeypatch.setattr(envs.psutil, "virtual_memory", lambda: SimpleNamespace(available=count))


@pytest.mark.parametrize(
    ("obs", "shape"),
    {
        "vector": (3,), "scalar": (1,), "matrix": (6,), "discrete": (5,), "multi": (5,), "tuple": (5,), "dict": (51,),
        "either": (4,), "image": (7, 9, 3), "first": (7, 9, 3), "tiny": (5, 5, 3), "grey": (8, 6, 1),
        "planes": (8, 8, 30), "unbounded": (6, 6, 2), "board": (40, 40, 3), "field": (40, 50, 1),
        "large": (21, 21, 3), "frames": (21, 21, 4),
    }.items(),
)  # fmt: skip
def test_every_kind_of_observation_trains_and_only_a_picture_is_resized(obs, shape, capsys):
    tasks = envs.make(TOY, 2, CPU, env_kwargs=[f"obs={obs}"])
    assert tasks.reset()[0].shape == (2, *shape)
    assert train(f"obs={obs}")[-1]["global_step"] >= 30
    assert ("averaged down from" in capsys.readouterr().out) == (obs in ("large", "frames"))


@pytest.mark.parametrize("obs", ["image", "first", "planes"])
def test_planes_keep_every_value_in_its_place(obs):
    tasks = envs.make(TOY, 2, CPU, env_kwargs=[f"obs={obs}"])
    tasks.reset()
    raw = tasks.task.views
    assert np.array_equal(tasks.seen[0], raw.transpose(0, 2, 3, 1) if obs == "first" else raw)


@pytest.mark.parametrize(
    ("actions", "count"), [("discrete", 5), ("multi", 6), ("binary", 4), ("pair", 8), ("named", 6), ("whole", 9)]
)
def test_every_discrete_action_can_be_taken(actions, count):
    listed = envs.action_list(SPACES[actions])
    assert len(set(map(str, listed))) == count and all(action in SPACES[actions] for action in listed)
    assert train(f"actions={actions}")[-1]["global_step"] >= 30


def test_an_episode_is_its_own_steps_and_no_more(build):
    agent, tasks, _ = build(hqca, env=TOY, env_kwargs=["longest=4"], num_envs=32, reward_scale=1)
    episodes = hqca.rollout(agent, tasks)
    lengths = [env.unwrapped.length for env in tasks.task.copies]
    assert len(set(lengths)) > 1
    assert episodes.mask.sum(0).tolist() == episodes.rewards.sum(0).tolist() == tasks.score.tolist() == lengths


def test_steps_leave_out_padding_and_returns_are_logged_in_the_tasks_units():
    rows = train(total_timesteps=100)  # a row a batch, and every real step pays 1
    assert [row["global_step"] for row in rows] == pytest.approx(np.cumsum([4 * row["score"] for row in rows]))
    assert all(row["episodic_return"] == row["score"] for row in rows)


def test_a_time_limit_is_the_end():
    assert {row["score"] for row in train("fault=endless", "max_episode_steps=7")} == {7}


def test_an_episode_with_no_end_is_cut_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr(envs, "MAX_STEPS", 9)
    with pytest.warns(UserWarning, match="cut at 9 steps"):
        assert [row["score"] for row in train("fault=endless", total_timesteps=100)] == [9, 9, 9]


@pytest.mark.parametrize("long_episode", [20, 2000])
def test_an_episode_that_outgrows_the_memory_is_cut_if_it_is_long_and_else_named(long_episode, monkeypatch, build):
    monkeypatch.setattr(envs, "LONG_EPISODE", long_episode)
    agent, tasks, _ = build(pg, env=TOY, env_kwargs=["max_episode_steps=100000"])
    free_memory(monkeypatch, 500_000)
    tasks.prepare(agent)
    for env in tasks.task.copies:
        env.unwrapped.fault = "endless"
    if long_episode == 20:
        with pytest.warns(UserWarning, match="cut at"):
            assert 20 <= len(pg.rollout(agent, tasks).mask) == tasks.room < 100
    else:
        with pytest.raises(envs.TaskError, match="outgrew the memory"):
            pg.rollout(agent, tasks)


def test_a_batch_that_cannot_fit_is_refused_before_its_copies_are_made(monkeypatch):
    free_memory(monkeypatch, 2**33)
    monkeypatch.setattr(envs.Hosted, "add_copies", lambda _: pytest.fail("the copies were made"))
    with pytest.raises(envs.TaskError, match="GiB of memory"):
        train(env="CartPole-v1", num_envs=2**18, hidden_size=128)


@pytest.mark.parametrize("obs", ["vector", "large"])
def test_the_memory_estimate_is_within_twice_what_autograd_keeps(obs, script, build, monkeypatch):
    kwargs = [f"obs={obs}", "fault=endless", "max_episode_steps=20"]
    agent, tasks, args = build(script, env=TOY, env_kwargs=kwargs, hidden_size=128, num_envs=4)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = script.compute_loss(agent, script.rollout(agent, tasks), args)[0]
    assert loss.requires_grad
    for weight in agent.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    free_memory(monkeypatch, 100 * sum(kept.values()))
    assert 0.5 < tasks.check_memory(agent, 1) / 2000 < 2


def test_a_task_can_report_its_own_score_and_noise():
    tasks = envs.make("benchmark.lottery:Lottery-v0", 400, CPU, reward_scale=1)
    tasks.reset()
    signs = torch.tensor([env.unwrapped.sign for env in tasks.task.copies])
    _, reward, _, _, info = tasks.step(torch.zeros(400, dtype=torch.long))
    assert torch.equal(info["score"], (signs % 4 == 0).float()) and torch.equal(reward, info["score"] + info["noise"])
    assert info["noise"].unique().tolist() == [-20, 20] and info["noise"].mean().abs() < 3


def test_added_noise_is_in_the_reward_and_not_in_the_score_and_a_given_scale_is_used():
    tasks = envs.make(TOY, 2000, CPU, reward_noise=3, reward_scale=2, env_kwargs=["longest=1"])
    tasks.reset()
    _, reward, _, _, info = tasks.step(torch.zeros(2000, dtype=torch.long))
    assert (info["score"] == 1).all() and torch.equal(reward, 2 + info["noise"])
    assert reward.std() == pytest.approx(6, rel=0.05)


@pytest.mark.parametrize(
    ("env", "kwargs", "cause"),
    [
        (TOY, ["fault=reward"], "NaN or infinite reward"),
        (TOY, ["fault=observation"], "NaN or infinite observation"),
        (TOY, ["obs=text"], "observations must be numbers"),
        (TOY, ["obs=huge"], "at most 262,144 numbers"),
        (TOY, ["actions=huge"], "at most 65,536 actions"),
        (TOY, ["colour=red"], "unexpected keyword argument 'colour'"),
        (TOY, ["longest"], "name=value"),
        ("my_tasks:Broken-v0", ["how=bare reset"], r"reset\(\) must return \(observation, info\)"),
        ("my_tasks:Broken-v0", ["how=old step"], r"step\(\) must return"),
        ("my_tasks:Broken-v0", ["how=shape"], "observation of shape"),
        ("my_tasks:Broken-v0", ["how=two rewards"], "a reward must be one number"),
        ("my_tasks:Broken-v0", ["how=raises"], r"ZeroDivisionError\('oh dear'\), at .*my_tasks.py:\d+"),
        ("my_tasks:Broken-v0", ["how=mask"], "action_mask"),
        ("my_tasks:OneSimulator-v0", [], "share one simulator"),
        ("my_tasks:OneWalker-v0", [], "share one simulator"),
        ("my_tasks:Corridor", ["fault=shape"], r"advance\(\) must give"),
        ("my_tasks:Corridor", ["fault=nan"], "NaN or infinite"),
        ("Pendulum-v1", [], "actions must be discrete"),
        ("nowhere:Toy-v0", [], "No module named 'nowhere'"),
        ("rktd", ["phases=1,2"], "phases must be three"),
    ],
)
def test_a_faulty_task_is_refused_by_name_before_anything_is_written(env, kwargs, cause, tmp_path):
    with pytest.raises(envs.TaskError, match=cause):
        train(*kwargs, env=env)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["LegacySeed", "SeedsGlobals", "BoxedReward", "Scribbler"])
def test_a_tasks_habits_change_no_number(name):
    assert train(env=f"my_tasks:{name}-v0") == train(env="my_tasks:Cue-v0") != train(env=f"my_tasks:{name}-v0", seed=2)


@pytest.mark.parametrize(
    ("name", "copies"), [("GlobalDraws", 4), ("Unseeded", 4), ("OneGenerator", 4), ("OneSimulator", 1)]
)
def test_copies_that_do_not_disturb_one_another_are_not_refused(name, copies):
    assert 0 < np.mean([row["score"] for row in train(env=f"my_tasks:{name}-v0", num_envs=copies)]) < 1


def test_no_two_copies_seeds_or_batches_start_alike():
    starts = []
    for seed in range(1, 5):
        torch.manual_seed(seed)
        tasks = envs.make("CartPole-v1", 8, CPU)
        for _ in range(2):
            tasks.reset()
            starts.append(tasks.seen[0])
    assert len(torch.cat(starts).unique(dim=0)) == 64


def test_keyword_arguments_are_read_as_people_type_them():
    typed = ["a=false", "b=True", "c=8x8", "d=0.5", "e=1,2", "f=none", "g=x=y", "h = 3", "i='7'"]
    expected = {"a": False, "b": True, "c": "8x8", "d": 0.5, "e": (1, 2), "f": None, "g": "x=y", "h": 3, "i": "7"}
    assert envs.parse_kwargs(typed) == expected


def test_minigrid_plays_to_its_own_limit_without_its_mission_string():
    with pytest.warns(UserWarning, match="does not see mission"):
        tasks = envs.make("minigrid:MiniGrid-DoorKey-16x16-v0", 1, CPU)
    tasks.reset()
    while not tasks.finished:
        tasks.step(torch.tensor([0]))
    assert tasks.t == 2560


def test_every_script_learns_a_task_that_needs_memory(script, monkeypatch):
    monkeypatch.setattr(script, "ROWS", 20)
    settings = {"num_envs": 32, "hidden_size": 16, "total_timesteps": 1e4, "learning_rate": 3e-3}
    rows = metrics(conftest.train(script, env="my_tasks:Recall-v0", **settings))
    assert rows[0]["score"] < 0.7 and rows[-1]["score"] > 0.9


def test_every_script_learns_a_users_batch_which_pays_nothing_after_its_end(script, monkeypatch):
    monkeypatch.setattr(script, "ROWS", 20)
    settings = {"num_envs": 32, "hidden_size": 32, "total_timesteps": 5e3, "learning_rate": 2e-3}
    rows = metrics(conftest.train(script, env="my_tasks:Corridor", **settings))
    assert 900 < rows[-1]["score"] <= 1000  # random play gets 220
