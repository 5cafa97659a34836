"""Settings take one path, from Python and from the command line, and are checked before anything is written."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import programs
import pytest
import torch
from conftest import ROOT, SMALL, checkpoint, contents, copy_of, metrics, resume, train

import envs
import hqca
import pg


def from_flags(**settings):
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        flags += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    return pg.parse(flags)


both_ways = pytest.mark.parametrize("make_args", [pg.Args, from_flags], ids=["python", "flags"])


@both_ways
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"env": "rktd"}, (0.9999, True, 0, 1e7)),
        ({"env": "combinatorial"}, (0.9, False, 0.45, 2e7)),
        ({"env": "Combinatorial-v0"}, (0.9, False, 0.45, 2e7)),
        ({"gamma": 0.9999, "discount_gradient": True, "env": "combinatorial"}, (0.9999, True, 0.45, 2e7)),
    ],
)
def test_a_task_has_its_own_defaults_which_yield_to_what_is_given_and_to_a_checkpoint(make_args, given, expected):
    folder = pg.train(make_args(**SMALL | given | {"total_timesteps": 1}))
    pg.train(make_args(env=given["env"], run_dir=folder, resume=True, total_timesteps=500, device="cpu"))
    args = checkpoint(folder)["args"]
    assert (args["gamma"], args["discount_gradient"], args["explore_coef"], args["explore_steps"]) == expected
    assert checkpoint(folder)["step"] >= 500


def test_help_shows_the_tasks_defaults(capsys):
    with pytest.raises(SystemExit):
        pg.parse(["--env", "combinatorial", "--help"])
    assert "discount factor (default: 0.9)" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        pg.parse(["--help"])
    assert "'gamma': 0.9," in " ".join(capsys.readouterr().out.split())


def test_a_gymnasium_id_of_a_papers_task_is_that_task():
    assert metrics(train(pg, env="RKTD-v0")) == metrics(train(pg, env="rktd"))


@both_ways
def test_on_resuming_a_setting_given_at_its_default_still_counts(make_args):
    folder = train(pg, learning_rate=3e-3, num_threads=2, layer_norm=True)
    for name, value in {"learning_rate": 5e-4, "layer_norm": False, "env": "hvktd"}.items():
        with pytest.raises(pg.RunError, match=f"cannot change --{name.replace('_', '-')}"):
            make_args(run_dir=folder, resume=True, **{name: value})
    assert make_args(run_dir=folder, resume=True).num_threads == 2
    assert make_args(run_dir=folder, resume=True, num_threads=1).num_threads == 1
    assert make_args(run_dir=folder, resume=True).device == "auto"  # the run had cpu


def test_the_settings_that_began_a_run_resume_it():
    args = pg.Args(env="my_tasks:Recall-v0", hidden_size=8, total_timesteps=64, device="cpu")
    folder = pg.train(args)
    pg.train(replace(args, run_dir=folder, resume=True, total_timesteps=None))
    assert [row["global_step"] for row in metrics(folder)] == [32, 64]


def test_paths_and_numpy_numbers_leave_a_checkpoint_that_loads():
    numbers = {"learning_rate": np.float64(1e-3), "seed": np.int64(3), "gamma": np.float32(0.5)}
    folder = train(pg, run_dir=Path("run"), env_kwargs=[np.str_("phases=2,2,2")], total_timesteps=24, **numbers)
    resume(pg, folder, total_timesteps=np.float64(48), **numbers)
    assert checkpoint(folder)["step"] == 48
    assert checkpoint(folder)["args"].items() >= {"learning_rate": 1e-3, "seed": 3, "gamma": 0.5}.items()


def test_every_env_kwargs_flag_counts_and_the_last_value_of_a_name_wins():
    args = pg.parse(["--env-kwargs", "a=1", "b=2", "--seed", "2", "--env-kwargs", "c=3", "--env-kwargs", "a=4"])
    assert args.env_kwargs == ("a=4", "b=2", "c=3")


def test_a_flag_that_a_user_adds_may_be_negative_or_a_path():
    added = '    shift: float = 0.0\n    data: Path = Path("a")\n    cap: float = math.inf\n    pg_coef:'
    mine = programs.script(copy_of("pg", "mine.py", ("    pg_coef:", added)))
    flags = "--shift -2.5 --data b --hidden-size 8 --num-envs 2 --total-timesteps 1 --device cpu"
    again = mine.Args(run_dir=mine.train(mine.parse(flags.split())), resume=True)
    assert (again.shift, again.data, again.cap) == (-2.5, Path("b"), np.inf)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "rktf"}, "unknown task 'rktf'"),
        ({"num_envs": 0}, "--num-envs"),
        ({"num_envs": 2**18}, "GiB of memory"),
        ({"hidden_size": 10**6}, "--hidden-size"),
        ({"hidden_size": 8.5}, "--hidden-size"),
        ({"gamma": 1.5}, "--gamma"),
        ({"optimizer": "Adam"}, "--optimizer 'Adam'.*'adam' or 'rmsprop'"),
        ({"hindsight_level": "mode"}, "--hindsight-level"),
        ({"learning_rat": 1}, "--learning-rat"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"ent_coef": -1}, "--ent-coef"),
        ({"hindsight_coef": -1}, "--hindsight-coef"),
        ({"explore_steps": 0}, "--explore-steps"),
        ({"total_timesteps": 0}, "--total-timesteps"),
        ({"total_timesteps": float("inf")}, "--total-timesteps"),
        ({"seed": 2**32}, "--seed"),  # torch's CPU generator would replay seed 0
        ({"num_quantiles": 0}, "--num-quantiles"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"reward_noise": 1}, "are for your own tasks"),
        ({"env": "CartPole-v1", "noise_scale": 0}, "--noise-scale is for"),
        ({"resume": True}, "needs --run-dir"),
        ({"resume": True, "run_dir": "typo"}, "missing"),
    ],
)
def test_bad_settings_raise_one_line_and_write_nothing(settings, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(envs.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**32}))
    with pytest.raises((hqca.RunError, envs.TaskError), match=cause) as refusal:
        train(hqca, **settings)
    assert "\n" not in str(refusal.value) and not list(tmp_path.iterdir())


def test_a_setting_that_is_edited_afterwards_is_checked_too():
    folder = train(pg)
    args, before = pg.Args(run_dir=folder, resume=True), contents(folder)
    args.optimizer = "Adam"
    with pytest.raises(pg.RunError, match="--optimizer"):
        pg.train(args)
    assert contents(folder) == before


@pytest.mark.parametrize("flags", ["--gamma 2", "--env rktf", "--run-dir file/run --hidden-size 8"])
def test_the_command_line_prints_one_line(flags):
    Path("file").touch()
    done = subprocess.run([sys.executable, ROOT / "pg.py", *flags.split()], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1


@pytest.mark.parametrize("flushing", [False, True])
@pytest.mark.parametrize("env", ["rktd", "rktf"])
def test_training_leaves_the_callers_threads_and_denormals_as_they_were(env, flushing, request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    flushing &= torch.set_flush_denormal(flushing)
    torch.set_num_threads(2)
    try:
        train(pg, env=env, num_threads=1, total_timesteps=1)
    except envs.TaskError:
        assert env == "rktf"
    assert torch.get_num_threads() == 2 and ((torch.tensor(1e-37) / 1000).item() == 0) == flushing


def test_the_experiments_name_is_text_in_the_folders_name():
    folder = train(pg, exp_name="../my idea", total_timesteps=1)
    assert folder.parent == Path("runs") and folder.name.startswith("rktd_____my_idea__1__")
    assert json.loads((folder / "args.json").read_text())["args"]["exp_name"] == "../my idea"


def test_the_gradient_is_clipped_only_when_asked(build):
    for limit in (None, 0.01):
        agent, tasks, args = build(pg, max_grad_norm=limit)
        logged = pg.update(agent, tasks, pg.make_optimizer(agent, args), args)["grad_norm"].item()
        used = torch.cat([weight.grad.flatten() for weight in agent.parameters()]).norm().item()
        assert logged > 0.1 and used == pytest.approx(limit or logged, rel=1e-3)


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (2, 2), (64, 4)])
def test_the_command_line_gives_a_papers_task_the_threads_that_pay(cores, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    assert pg.parse([]).num_threads == pg.parse(["--env", "HVKTD-v0"]).num_threads == threads
    assert pg.parse(["--env", "CartPole-v1"]).num_threads == pg.parse(["--num-threads", "1"]).num_threads == 1
    assert pg.Args().num_threads == 1  # a caller may have loaded torch first, whose threads then spin
