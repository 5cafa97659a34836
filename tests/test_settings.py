"""Settings take one path, from Python and from the command line, and are checked before anything is written."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, checkpoint, contents, copy_of, load, metrics, python, resume, train

import envs
import hqca
import pg


def from_python(**settings):
    return pg.train(pg.Args(**settings))


def from_flags(**settings):
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        flags += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    return pg.train(*pg.parse(flags))


both_ways = pytest.mark.parametrize("run", [from_python, from_flags])


@pytest.mark.parametrize("env", ["rktd", "combinatorial", "CartPole-v1"])
def test_the_command_line_and_python_have_the_same_defaults(script, env):
    torch.set_num_threads(2)
    assert script.parse([])[0] == script.Args()
    assert script.parse(["--env", env])[0] == script.Args(env=env)
    assert script.Args(env=env).num_threads == 1


@both_ways
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"env": "rktd"}, (0.9999, False, 0, 1e7)),
        ({"env": "combinatorial"}, (0.9, False, 0.45, 2e7)),
        ({"env": "Combinatorial-v0"}, (0.9, False, 0.45, 2e7)),
        ({"gamma": 0.9999, "discount_gradient": True, "env": "combinatorial"}, (0.9999, True, 0.45, 2e7)),
    ],
)
def test_a_task_has_its_own_defaults_which_yield_to_what_is_given_and_to_a_checkpoint(run, given, expected):
    folder = run(**SMALL | given | {"total_timesteps": 1})
    run(env=given["env"], run_dir=folder, resume=True, total_timesteps=300, device="cpu")
    run(run_dir=folder, resume=True, total_timesteps=600, device="cpu")
    args = checkpoint(folder)["args"]
    assert (args["gamma"], args["discount_gradient"], args["explore_coef"], args["explore_steps"]) == expected
    assert checkpoint(folder)["step"] >= 600


def test_help_can_be_piped_in_a_windows_encoding():
    done = python("hqca.py --help", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and "--gae-lambda" in done.stdout, done.stderr


def test_every_scripts_help_fits_that_encoding(script, capsys):
    with pytest.raises(SystemExit):
        script.parse(["--help"])
    text = capsys.readouterr().out
    assert "--gae-lambda" in text and "".join(filter(str.isalpha, text)).encode("cp1252")


def test_a_gymnasium_id_of_a_papers_task_is_that_task():
    assert metrics(train(pg, env="RKTD-v0")) == metrics(train(pg, env="rktd"))


@both_ways
@pytest.mark.parametrize("change", [{"env": "hvktd"}, {"gamma": 0.9999}, {"num_envs": 256}, {"seed": 2}])
def test_resuming_refuses_a_changed_setting_even_if_it_is_the_tasks_own_value(run, change):
    folder = train(pg, gamma=0.5, total_timesteps=1)
    with pytest.raises(pg.RunError, match=f"cannot change {next(iter(change))}"):
        run(run_dir=folder, resume=True, **change)


@pytest.mark.parametrize(
    "default", [{"learning_rate": 5e-4}, {"layer_norm": False}, {"env": "rktd"}, {"max_grad_norm": None}]
)
def test_on_resuming_a_flag_at_its_default_still_counts_but_in_python_it_is_left_out(default):
    settings = {"env": "hvktd", "learning_rate": 3e-3, "layer_norm": True, "max_grad_norm": 1}
    folder = train(pg, total_timesteps=1, **settings)
    with pytest.raises(pg.RunError, match=f"cannot change {next(iter(default))}"):
        from_flags(run_dir=folder, resume=True, **default)
    assert checkpoint(resume(pg, folder, **default))["args"].items() >= settings.items()


def test_a_resumed_run_keeps_its_threads_unless_a_flag_changes_them():
    folder = train(pg, num_threads=2, total_timesteps=1)
    for run, flags, threads in (from_python, {}, 2), (from_flags, {}, 2), (from_flags, {"num_threads": 1}, 1):
        assert checkpoint(run(run_dir=folder, resume=True, **flags))["args"]["num_threads"] == threads


@both_ways
def test_a_short_run_is_extended_to_the_tasks_whole_budget_only_when_that_is_asked_for(run, monkeypatch):
    defaults = envs.defaults("rktd") | {"total_timesteps": 360}
    monkeypatch.setattr(envs, "defaults", lambda _: defaults)
    folder = train(pg, total_timesteps=120)
    assert checkpoint(run(run_dir=folder, resume=True, device="cpu"))["step"] == 120
    assert checkpoint(run(run_dir=folder, resume=True, device="cpu", total_timesteps=360))["step"] == 360


def test_the_settings_that_began_a_run_resume_it():
    args = pg.Args(env="my_tasks:Recall-v0", hidden_size=8, total_timesteps=64, device="cpu")
    folder = pg.train(args)
    pg.train(replace(args, run_dir=folder, resume=True))
    pg.train(replace(args, run_dir=folder, resume=True, total_timesteps=None))
    assert [row["global_step"] for row in metrics(folder)] == [32, 64]


def test_paths_and_numpy_numbers_leave_a_checkpoint_that_loads():
    numbers = {"learning_rate": np.float64(1e-3), "seed": np.int64(3), "gamma": np.float32(0.5)}
    numbers |= {"layer_norm": np.True_, "device": torch.device("cpu")}
    folder = train(pg, run_dir=Path("run"), env_kwargs=[np.str_("phases=2,2,2")], total_timesteps=24, **numbers)
    resume(pg, folder, total_timesteps=np.float64(48), **numbers)
    assert checkpoint(folder)["step"] == 48
    assert checkpoint(folder)["args"].items() >= {"learning_rate": 1e-3, "seed": 3, "gamma": 0.5}.items()


def test_every_env_kwargs_flag_counts_and_the_last_value_of_a_name_wins():
    args, _ = pg.parse(["--env-kwargs", "a=1", "b=2", "--seed", "2", "--env-kwargs", "c=3", "--env-kwargs", "a=4"])
    assert args.env_kwargs == ("a=4", "b=2", "c=3")


def test_a_flag_that_a_user_adds_may_be_negative_or_a_path():
    added = '    shift: float = 0.0\n    data: Path = Path("a")\n    cap: float = math.inf\n    pg_coef:'
    edit = (
        "    baseline = values\n",
        '    baseline = values\n    logs["size"] = len((args.data / "file").read_text())\n',
    )
    mine = load(copy_of("pg", "mine.py", ("    pg_coef:", added), edit))
    Path("b").mkdir()
    Path("b/file").write_text("abc")
    flags = "--shift -2.5 --data b --hidden-size 8 --num-envs 2 --total-timesteps 1 --device cpu"
    folder = mine.train(*mine.parse(flags.split()))
    resume(mine, folder, total_timesteps=240)
    resume(mine, folder, total_timesteps=360, data=Path("b"))
    assert [row["size"] for row in metrics(folder)] == [3, 3, 3]
    assert checkpoint(folder)["args"].items() >= {"shift": -2.5, "data": "b", "cap": np.inf}.items()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "rktf"}, "rktf"),
        ({"num_envs": 0}, "num_envs"),
        ({"hidden_size": 10**6}, "hidden_size"),
        ({"gamma": 1.5}, "gamma"),
        ({"gae_lambda": 1.5}, "gae_lambda"),
        ({"optimizer": "Adam"}, "optimizer.*'adam'.*'rmsprop'.*'Adam'"),
        ({"hindsight_level": "mode"}, "hindsight_level"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"ent_coef": -1}, "ent_coef"),
        ({"hindsight_coef": -1}, "hindsight_coef"),
        ({"kappa": -1}, "kappa"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"explore_steps": 0}, "explore_steps"),
        ({"total_timesteps": 0}, "total_timesteps"),
        ({"total_timesteps": float("inf")}, "total_timesteps"),
        ({"seed": 2**32}, "seed"),  # torch's CPU generator would replay seed 0
        ({"num_quantiles": 0}, "num_quantiles"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"reward_noise": 1}, "--reward-noise"),
        ({"env": "CartPole-v1", "noise_scale": 0}, "--noise-scale"),
        ({"resume": True}, "needs --run-dir"),
        ({"resume": True, "run_dir": "typo"}, "typo"),
    ],
)
def test_bad_settings_raise_one_line_and_write_nothing(settings, cause, tmp_path):
    with pytest.raises((hqca.RunError, envs.TaskError, FileNotFoundError), match=cause) as refusal:
        train(hqca, **settings)
    assert "\n" not in str(refusal.value) and not list(tmp_path.iterdir())


def test_the_command_line_refuses_an_unknown_choice(capsys):
    with pytest.raises(SystemExit) as stop:
        hqca.parse(["--hindsight-level", "mode"])
    assert stop.value.code == 2 and "argmax" in capsys.readouterr().err


def test_a_setting_that_is_edited_afterwards_is_checked_too():
    folder = train(pg)
    args, before = pg.Args(run_dir=folder, resume=True), contents(folder)
    args.optimizer = "Adam"
    with pytest.raises(pg.RunError, match="optimizer"):
        pg.train(args)
    assert contents(folder) == before


@pytest.mark.parametrize("flags", ["--gamma 2", "--env rktf", "--run-dir file/run --hidden-size 8"])
def test_the_command_line_prints_one_line(flags):
    Path("file").touch()
    done = python(f"pg.py {flags}")
    assert done.returncode == 1 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1


@pytest.mark.parametrize("device", ["cpu", "cuda:99"])
def test_training_gives_the_caller_back_its_threads_and_its_denormal_numbers(device):
    torch.set_num_threads(2)
    try:
        train(pg, device=device, total_timesteps=1)
    except envs.TaskError:
        assert device != "cpu"
    assert torch.get_num_threads() == 2 and (torch.tensor(1e-37) / 1000).item() > 0


def test_the_experiments_name_is_text_in_the_folders_name():
    folder = train(pg, exp_name="../my idea", total_timesteps=1)
    assert folder.parent == Path("runs") and folder.name.startswith("rktd_____my_idea__1__")
    assert json.loads((folder / "args.json").read_text())["args"]["exp_name"] == "../my idea"


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, None),
        ({"max_grad_norm": 0.01}, 0.01),
        ({"env": "CartPole-v1"}, 1),
        ({"env": "CartPole-v1", "max_grad_norm": 2}, 2),
        ({"env": "CartPole-v1", "reward_scale": 1}, None),
    ],
)
def test_the_gradient_is_clipped_only_when_asked_or_when_rewards_are_normalised(build, settings, limit):
    agent, tasks, args = build(pg, vf_coef=100, **settings)
    logged = pg.update(agent, tasks, pg.make_optimizer(agent, args), args)["grad_norm"].item()
    used = torch.cat([weight.grad.flatten() for weight in agent.parameters()]).norm().item()
    assert logged > 10 and used == pytest.approx(limit or logged, rel=1e-3)
