"""Users' own tasks, and the faults that such tasks are known for."""

import shutil
import subprocess
import sys
from unittest import mock

import conftest
import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import CPU, ROOT, metrics, resume
from gymnasium import spaces
from my_tasks import SPACES

import envs
import hqca
import other_envs
import pg

TOY = "my_tasks:Toy-v0"


def train(*kwargs, env=TOY, **settings):
    settings = {"num_envs": 4, "total_timesteps": 30} | settings
    return metrics(conftest.train(hqca, env=env, env_kwargs=kwargs, **settings))


def copies(tasks):
    return [env.unwrapped for env in tasks.task.copies.envs.values()]


def play(tasks, action=0):
    tasks.reset()
    while not tasks.finished:
        tasks.step(torch.full((tasks.num_envs,), action))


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
    raw = np.array(tasks.task.views)
    assert np.array_equal(tasks.seen[0], raw.transpose(0, 2, 3, 1) if obs == "first" else raw)


@pytest.mark.parametrize(
    ("actions", "count"), [("discrete", 5), ("multi", 6), ("binary", 4), ("pair", 8), ("named", 6), ("whole", 9)]
)
def test_every_discrete_action_can_be_taken(actions, count):
    listed = other_envs.action_list(SPACES[actions])
    assert len(set(map(str, listed))) == count and all(action in SPACES[actions] for action in listed)
    assert train(f"actions={actions}")[-1]["global_step"] >= 30


def test_an_episode_is_its_own_steps_and_no_more(build):
    agent, tasks, _ = build(hqca, env=TOY, env_kwargs=["longest=4"], num_envs=32, reward_scale=1)
    episodes = hqca.rollout(agent, tasks)
    lengths = [env.length for env in copies(tasks)]
    assert len(set(lengths)) > 1
    assert episodes.mask.sum(0).tolist() == episodes.rewards.sum(0).tolist() == tasks.score.tolist() == lengths


def test_steps_leave_out_padding_and_returns_are_logged_in_the_tasks_units():
    rows = train(total_timesteps=100)  # a row a batch, and every real step pays 1
    assert [row["global_step"] for row in rows] == pytest.approx(np.cumsum([4 * row["score"] for row in rows]))
    assert all(row["episodic_return"] == row["score"] for row in rows)


def test_a_time_limit_is_the_end():
    assert {row["score"] for row in train("fault=endless", "max_episode_steps=7")} == {7}


def test_an_episode_with_no_end_is_cut_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr(other_envs, "MAX_STEPS", 9)
    with pytest.warns(UserWarning, match="cut at 9 steps"):
        assert [row["score"] for row in train("fault=endless", total_timesteps=100)] == [9, 9, 9]


@pytest.mark.parametrize("obs", ["scalar", "matrix", "discrete", "multi", "binary", "tuple", "dict", "either", "pair"])
def test_an_observation_in_its_space_is_flattened_as_gymnasium_flattens_it(obs):
    SPACES[obs].seed(0)
    for sample in (SPACES[obs].sample() for _ in range(10)):
        assert np.array_equal(other_envs.flatten(SPACES[obs], sample), spaces.flatten(SPACES[obs], sample))


def test_too_many_copies_are_refused_before_one_is_made(monkeypatch):
    monkeypatch.setattr(gym, "make", lambda *_, **__: pytest.fail("a copy was made"))
    with pytest.raises(envs.TaskError, match="at most 65,536 copies"):
        train(env="CartPole-v1", num_envs=2**18)


@pytest.mark.parametrize("env", ["my_tasks:Cue-v0", TOY])
def test_a_runs_first_line_says_when_the_tasks_score_replaces_the_return_even_on_resuming(env, capsys):
    folder = conftest.train(pg, env=env, total_timesteps=4)
    first_lines = [capsys.readouterr().out.splitlines()[0]]
    resume(pg, folder, total_timesteps=40)
    first_lines.append(capsys.readouterr().out.splitlines()[0])
    assert ['info["score"]' in line for line in first_lines] == [env != TOY] * 2


def test_recording_keeps_each_number_and_flag_of_the_info_with_nan_where_there_is_none():
    tasks = envs.make("my_tasks:Reports-v0", 16, CPU, reward_noise=2)
    play(tasks)
    assert tasks.infos == []
    tasks.recording = True
    play(tasks)
    assert all(entry.keys() == {"score", "noise", "long", "left", "length"} for entry in tasks.infos)
    seen = {key: np.array([entry[key] for entry in tasks.infos]) for key in tasks.infos[0]}
    lengths, t = np.array([env.length for env in copies(tasks)]), np.arange(tasks.t + 1)[:, None]
    np.testing.assert_equal(seen["long"], np.where(t == 0, lengths > 3, np.nan))
    np.testing.assert_equal(seen["left"], np.where((t > 0) & (t <= lengths), lengths - t, np.nan))
    np.testing.assert_equal(seen["length"], np.where(t == lengths, lengths, np.nan))
    np.testing.assert_equal(seen["score"], np.minimum(t, lengths))
    np.testing.assert_allclose(seen["noise"], [0 * lengths, *np.array(tasks.paid) - (t[1:] <= lengths)], atol=1e-6)


def test_recording_keeps_the_info_of_a_users_batch_as_it_was_at_each_step():
    tasks = envs.make("my_tasks:Corridor", 1, CPU)
    tasks.recording = True
    for _ in range(2):
        play(tasks, action=1)
        np.testing.assert_equal([entry["place"].item() for entry in tasks.infos], [np.nan, 1, 2, 3] + [np.nan] * 3)


def test_recording_keeps_a_picture_of_the_reset_and_of_each_step():
    tasks = envs.make("RKTD-v0", 2, CPU, env_kwargs=["phases=1,1,1"])
    tasks.recording = True
    play(tasks)
    assert len({picture.tobytes() for picture in tasks.pictures}) == len(tasks.infos) == 4


def test_a_task_can_report_its_own_score_and_noise():
    tasks = envs.make("benchmark.lottery:Lottery-v0", 400, CPU, reward_scale=1)
    tasks.reset()
    signs = torch.tensor([env.sign for env in copies(tasks)])
    _, reward, _, _, info = tasks.step(torch.zeros(400, dtype=torch.long))
    assert info["score"].tolist() == (signs % 4 == 0).tolist()
    assert reward.tolist() == (info["score"] + info["noise"]).tolist()
    assert info["noise"].unique().tolist() == [-20, 20] and info["noise"].mean().abs() < 3


def test_added_noise_is_in_the_reward_and_not_in_the_score_and_a_given_scale_is_used():
    tasks = envs.make(TOY, 2000, CPU, reward_noise=3, reward_scale=2, env_kwargs=["longest=1"])
    tasks.reset()
    _, reward, _, _, info = tasks.step(torch.zeros(2000, dtype=torch.long))
    assert (info["score"] == 1).all() and torch.allclose(reward.double(), 2 * (1 + info["noise"]), atol=1e-5)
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
        ("my_tasks:Broken-v0", ["how=range"], r"-1, which is not in Discrete\(3\)"),
        ("my_tasks:Broken-v0", ["how=two rewards"], "a reward must be one number"),
        ("my_tasks:Broken-v0", ["how=raises"], r"ZeroDivisionError\('oh dear'\), at .*my_tasks.py:\d+"),
        ("my_tasks:Broken-v0", ["how=mask"], "action_mask"),
        ("my_tasks:OneSimulator-v0", [], "share one simulator"),
        ("my_tasks:OneWalker-v0", [], "share one simulator"),
        ("my_tasks:Corridor", ["fault=shape"], r"advance\(\) must give"),
        ("my_tasks:Corridor", ["fault=nan"], "NaN or infinite"),
        ("FrozenLake-v1", ["is_slippery=flase"], "is_slippery must be true or false"),
        ("my_tasks:InheritedSwitches-v0", ["windy=n"], "windy must be true or false"),
        ("rktd", ["colour=red"], "unexpected keyword argument 'colour'"),
        ("Pendulum-v1", [], "actions must be discrete"),
        ("nowhere:Toy-v0", [], "No module named 'nowhere'"),
        ("rktd", ["phases=1,2"], "phases must be three"),
    ],
)
def test_a_faulty_task_is_refused_by_name_before_anything_is_written(env, kwargs, cause, tmp_path):
    with pytest.raises(envs.TaskError, match=cause):
        train(*kwargs, env=env)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["LegacySeed", "SeedsGlobals", "BoxedReward", "TensorReward", "Scribbler"])
def test_a_tasks_habits_change_no_number(name):
    assert train(env=f"my_tasks:{name}-v0") == train(env="my_tasks:Cue-v0") != train(env=f"my_tasks:{name}-v0", seed=2)


@pytest.mark.parametrize(
    ("name", "copies"), [("GlobalDraws", 4), ("Unseeded", 4), ("OneGenerator", 4), ("OneSimulator", 1)]
)
def test_copies_that_do_not_disturb_one_another_are_not_refused(name, copies):
    assert 0 < np.mean([row["score"] for row in train(env=f"my_tasks:{name}-v0", num_envs=copies)]) < 1


def test_a_task_runs_outside_the_agents_no_grad_and_autocast():
    tasks = envs.make("my_tasks:Differentiates-v0", 2, CPU)
    with torch.no_grad(), torch.autocast("cpu"):
        play(tasks)
        assert torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()


def test_copies_share_no_argument():
    assert {row["score"] for row in train("shelf=[3]", env="my_tasks:Shelf-v0")} == {3}


def test_one_seed_gives_one_set_of_draws_from_a_tasks_spaces_and_no_space_repeats_another():
    def draws(seed):
        tasks = envs.make("my_tasks:Samples-v0", 4, CPU)
        tasks.recording = True
        tasks.reset(seed=seed)
        return [tuple(tasks.infos[0][name].tolist()) for name in ("action_space", "winds", "goals", "own")]

    assert draws(1) == draws(1) and len({*draws(1), *draws(2)}) == 8


def test_a_task_has_the_cuda_generator_seeded_and_then_restored(monkeypatch):
    generator = torch.Generator().manual_seed(5)  # it stands in for the second GPU's
    monkeypatch.setattr(torch, "cuda", mock.Mock(current_device=lambda: 1, default_generators=[None, generator]))
    before, draws = generator.get_state(), []
    for seed in (1, 1, 2):
        with other_envs.own_randomness(seed, torch.device("cuda")):
            draws.append(torch.rand((), generator=generator))
    assert draws[0] == draws[1] != draws[2] and torch.equal(generator.get_state(), before)


def test_only_a_task_that_says_so_may_be_captured_in_a_cuda_graph():
    names = "rktd", "my_tasks:Corridor", "my_tasks:NumpyCoins", TOY
    assert [envs.make(env, 2, CPU).on_device for env in names] == [True, True, False, False]


def test_a_batch_that_draws_with_numpy_resumes_exactly():
    settings = {"env": "my_tasks:NumpyCoins", "num_envs": 8}
    folder = resume(pg, conftest.train(pg, total_timesteps=40, **settings), total_timesteps=80)
    assert metrics(folder) == metrics(conftest.train(pg, total_timesteps=80, **settings))


@pytest.mark.parametrize(
    ("name", "now"), [("vector", spaces.Box(0, 1, (4,))), ("discrete", spaces.Discrete(6)), ("large", SPACES["frames"])]
)
def test_a_run_is_not_resumed_on_a_task_whose_spaces_have_changed(name, now, monkeypatch):
    folder = conftest.train(pg, env=TOY, env_kwargs=["obs=large"] * (name == "large"), total_timesteps=1)
    monkeypatch.setitem(SPACES, name, now)
    with pytest.raises(envs.TaskError, match="but the run was trained on"):
        resume(pg, folder, total_timesteps=100)


def test_envs_py_alone_plays_the_papers_tasks_and_names_the_file_that_others_need():
    shutil.copy(ROOT / "envs.py", ".")
    program = "import envs; print(envs.make('rktd', 2, 'cpu').horizon); envs.make('CartPole-v1', 2, 'cpu')"
    hidden = "import sys; sys.modules['other_envs'] = None; "  # in case the project is installed
    done = subprocess.run([sys.executable, "-c", hidden + program], capture_output=True, text=True)
    assert done.stdout == "60\n" and "copy other_envs.py" in done.stderr.splitlines()[-1]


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
    assert envs.parse_kwargs(typed, {}) == expected


@pytest.mark.parametrize("env", ["my_tasks:Switches-v0", "my_tasks:InheritedSwitches-v0"])
def test_yes_no_on_and_off_are_flags_unless_they_are_quoted_or_the_default_is_text(env):
    tasks = envs.make(env, 1, CPU, env_kwargs=["windy=No", "mode=off", "lights=on", "answer='yes'"])
    assert copies(tasks)[0].given == {"windy": False, "mode": "off", "lights": True, "answer": "yes"}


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
