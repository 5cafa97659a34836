"""The run folder: what it holds, resuming, and refusals."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import filelock
import pytest
import torch
from conftest import ROOT, checkpoint, contents, copy_of, load, metrics, python, resume, run_here, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as RunningLoader

import hqca
import pg

SMALL_FLAGS = "--hidden-size 8 --num-envs 2 --device cpu"


def assert_same_run(folder, expected, board_may_miss=0):
    rows = metrics(expected)
    assert metrics(folder) == rows
    torch.testing.assert_close(checkpoint(folder)["agent"], checkpoint(expected)["agent"], rtol=0, atol=0)
    shown = [
        event.step
        for event in EventAccumulator(str(folder), purge_orphaned_data=False).Reload().Scalars("charts/score")
    ]
    assert len(set(shown) & {row["global_step"] for row in rows}) == len(shown) >= len(rows) - board_may_miss


def error_line(done):
    """What a process that failed wrote beside its progress bar, which must be one line."""
    (line,) = (line for line in done.stderr.splitlines() if line.strip() and not re.search(r"step/s|s/step", line))
    assert done.returncode == 1 and line.startswith("error: ")
    return line


@pytest.mark.parametrize("env", ["hvktd", "rktd", "combinatorial"])
def test_a_run_writes_its_settings_source_and_rows(script, env, capsys):
    folder = train(script, env=env, seed=3, optimizer="adam", layer_norm=True)
    assert folder.parent == Path("runs") and folder.name.startswith(f"{env}__{script.__name__}__3__")
    about, last = json.loads((folder / "args.json").read_text()), metrics(folder)[-1]
    assert (about["format"], about["args"]["env"], about["versions"]["torch"]) == (6, env, version("torch"))
    assert about["args"].keys() == vars(script.Args()).keys() - {"device", "run_dir", "resume"}
    for name in (f"{script.__name__}.py", "envs.py"):
        assert (folder / "source/0" / name).read_bytes() == (ROOT / name).read_bytes()
    assert {"episodic_return", "score", "variance_ratio", "entropy", "value_loss"} < last.keys()
    assert last["global_step"] == checkpoint(folder)["step"] >= 600
    as_pg = [row["variance_ratio"] == 1 for row in metrics(folder)]
    if script.__name__ == "pg_reward_model":  # a batch in which β is 0 has PG's advantage
        assert not all(as_pg)
    else:
        assert set(as_pg[1:]) == {script is pg}
    board = EventAccumulator(str(folder)).Reload()
    assert {"charts/SPS", "losses/policy_loss"} < set(board.Tags()["scalars"])
    assert b'"seed": 3' in board.Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    first_line = capsys.readouterr().out.splitlines()[0]
    assert all(part in first_line for part in (f"{script.__name__}.py", "cpu", env, "5×5×3", str(folder)))


@pytest.mark.parametrize("extended", [False, True])
def test_the_last_lines_score_is_the_one_that_plot_py_gives(extended, capsys):
    folder = train(pg, env="CartPole-v1", total_timesteps=1000, learning_rate=0.01)
    if extended:  # the rows now have two widths
        resume(pg, folder, total_timesteps=6000)
    score = float(re.match(r"score (\S+)", capsys.readouterr().out.splitlines()[-1])[1])
    run_here(f"benchmark/plot.py {folder}")
    plotted = float(re.search(r"\| (\S+) \[", capsys.readouterr().out)[1])
    assert float(f"{score:.3g}") == plotted and score != pytest.approx(metrics(folder)[-1]["score"], rel=0.01)


def test_a_seed_gives_its_own_numbers_in_a_folder_of_its_own():
    first, again, other = train(pg, seed=1), train(pg, seed=1), train(pg, seed=2)
    assert first != again and metrics(first) == metrics(again) != metrics(other)


def test_a_row_is_the_mean_of_the_batches_since_the_last(monkeypatch):
    batches = [row["episodic_return"] for row in metrics(train(pg, total_timesteps=720))]
    monkeypatch.setattr(pg, "ROWS", 2)
    rows = metrics(train(pg, total_timesteps=720))
    assert [row["episodic_return"] for row in rows] == pytest.approx([sum(batches[:3]) / 3, sum(batches[3:]) / 3])
    assert [row["episodes"] for row in rows] == [6, 6]


def test_a_run_with_no_end_in_sight_is_still_saved(monkeypatch):
    def updates(*_):
        yield from [{name: torch.tensor(10**6) for name in ("score", "loss", "grad_norm", "steps")}] * 5
        raise KeyboardInterrupt

    monkeypatch.setattr(pg, "repeat", updates)
    with pytest.raises(KeyboardInterrupt):
        train(pg, total_timesteps=1e15, run_dir="run")
    assert checkpoint("run")["step"] == 4 * 10**6


@pytest.mark.parametrize("env", ["rktd", "CartPole-v1", "my_tasks:GlobalDraws-v0", "my_tasks:Corridor"])
def test_a_run_stopped_between_two_rows_resumes_to_the_unbroken_run(script, env, monkeypatch):
    monkeypatch.setattr(script, "ROWS", 3)
    settings = {"env": env, "total_timesteps": 60 if "my_tasks" in env else 720}
    expected, rollout, calls = train(script, **settings), script.rollout, []

    def interrupted(*args):
        calls.append(len(checkpoint("broken")["rows"]))
        if calls[-2:] == [1, 1]:
            raise KeyboardInterrupt
        return rollout(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script, "rollout", interrupted)
        train(script, run_dir="broken", **settings)
    assert_same_run(resume(script, "broken"), expected)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_process_resumes_to_the_unbroken_run(how):
    flags = "--hidden-size 8 --num-envs 2 --total-timesteps 4800 --device cpu --run-dir killed"
    process = subprocess.Popen(
        [sys.executable, ROOT / "hqca.py", *flags.split()],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    )
    table = Path("killed/metrics.csv")
    while process.poll() is None and not (table.exists() and table.read_text().count("\n") > 5):
        time.sleep(0.01)
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    assert_same_run(resume(hqca, "killed"), train(hqca, total_timesteps=4800), board_may_miss=1)


@pytest.mark.parametrize("files_written", [0, 1, 2])
def test_a_kill_while_saving_leaves_every_file_whole(files_written, monkeypatch):
    folder, expected, synced = train(pg, total_timesteps=240), train(pg), []

    def cut_short(descriptor):
        if len(synced) == files_written:
            pg.os.ftruncate(descriptor, 5)
            raise SystemExit
        synced.append(descriptor)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(pg.os, "fsync", cut_short)
        resume(pg, folder, total_timesteps=600)
    assert json.loads((folder / "args.json").read_text())["script"] == "pg" and metrics(folder) == metrics(expected)[:2]
    assert_same_run(resume(pg, folder, total_timesteps=600), expected)


FILLS_THE_DISK = """
import os, resource, torch, envs

class Task(envs.Batch):
    horizon = 1

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, obs_shape=(1,), num_actions=2)

    def begin(self):
        if "FILL" in os.environ and os.path.exists("run/metrics.csv") and len(open("run/metrics.csv").readlines()) > 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))  # from now on, no file can grow

    def advance(self, actions):
        return actions.float(), actions >= 0

    def observe(self):
        return torch.ones(self.num_envs, 1)
"""


def test_a_full_disk_gives_one_line_and_loses_nothing(monkeypatch):
    Path("fills.py").write_text(FILLS_THE_DISK)
    monkeypatch.syspath_prepend(Path.cwd())
    done = python(f"pg.py {SMALL_FLAGS} --env fills:Task --total-timesteps 20 --run-dir run", FILL="1")
    assert "File too large" in error_line(done)
    expected = train(pg, env="fills:Task", total_timesteps=20)
    assert metrics("run") == metrics(expected)[:3] and json.loads(Path("run/args.json").read_text())
    assert_same_run(resume(pg, "run"), expected)


def test_a_running_tensorboard_goes_on_showing_a_resumed_run():
    folder = train(pg, total_timesteps=240)
    loader = RunningLoader(str(folder)).Reload()
    assert [event.step for event in loader.Tensors("charts/score")] == [120, 240]
    assert python(f"pg.py --run-dir {folder} --resume --total-timesteps 480 --device cpu").returncode == 0
    assert [event.step for event in loader.Reload().Tensors("charts/score")] == [120, 240, 360, 480]


def test_a_tilde_in_the_run_folder_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run_here(f"pg.py {SMALL_FLAGS} --run-dir=~/a --total-timesteps 120")
    run_here("pg.py --run-dir=~/a --resume --total-timesteps 240 --device cpu")
    assert resume(pg, "~/a", total_timesteps=360) == tmp_path / "home/a" and len(metrics("home/a")) == 3
    assert pg.read_checkpoint("~/a")["step"] == 360 and not Path("~").exists()


def test_the_exploring_entropy_cost_falls_in_a_line_to_0_across_a_resume():
    folder = train(pg, total_timesteps=240, pg_coef=0, vf_coef=0, ent_coef=0.1, explore_coef=0.4, explore_steps=480)
    rows = metrics(resume(pg, folder, total_timesteps=720))  # 120 steps a batch
    assert [-row["loss"] / row["entropy"] for row in rows] == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1, 0.1])


def test_a_checkpoint_of_a_later_format_is_refused():
    folder = train(pg)
    torch.save(checkpoint(folder) | {"format": pg.FORMAT + 1}, folder / "checkpoint.pt")
    with pytest.raises(pg.RunError, match=f"format {pg.FORMAT + 1}$"):
        resume(pg, folder)


def test_resuming_a_finished_run_changes_nothing():
    assert_same_run(resume(pg, train(pg)), train(pg))


def test_a_copy_may_log_a_python_float_and_a_log_added_midway_is_a_new_column():
    folder = train(load(copy_of("pg", "a/mine.py")), total_timesteps=240)
    edit = "    baseline = values\n", '    baseline = values\n    logs["half"] = 0.5\n'
    rows = metrics(resume(load(copy_of("pg", "b/mine.py", edit)), folder, total_timesteps=600))
    assert [row.pop("half", None) for row in rows] == [None, None, 0.5, 0.5, 0.5]
    assert rows == metrics(train(pg))
    assert b'"half"' in (folder / "source/240/mine.py").read_bytes()
    assert b'"half"' not in (folder / "source/0/mine.py").read_bytes()


def test_a_run_folder_is_never_written_over():
    folder = train(pg)
    before = contents(folder)
    for attempt, cause in [
        (lambda: train(pg, run_dir=folder), "not empty"),
        (lambda: resume(hqca, folder), "from pg.py"),
        (lambda: resume(pg, folder, learning_rate=0.5), "cannot change learning_rate"),
        (lambda: resume(pg, folder, total_timesteps=5), "cannot lower"),
    ]:
        with pytest.raises((pg.RunError, hqca.RunError), match=cause):
            attempt()
    assert contents(folder) == before


def test_a_second_writer_is_refused_and_is_not_told_of_the_lock_file():
    folder = train(pg)
    with filelock.FileLock(folder / ".lock"):
        before = contents(folder)
        line = error_line(python(f"pg.py --run-dir {folder} --resume --total-timesteps 720 --device cpu"))
        assert "another process" in line and str(folder) in line and ".lock" not in line
        assert contents(folder) == before


def test_a_run_holds_its_folder_while_it_trains_and_then_lets_go(monkeypatch):
    def update(*_):
        with pytest.raises(filelock.Timeout):
            resume(pg, "run")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pg, "update", update)
        train(pg, run_dir="run")
    assert_same_run(resume(pg, "run"), train(pg))


@pytest.mark.parametrize("poison", [lambda loss: loss * torch.nan, lambda loss: (loss - loss).sqrt()])
def test_a_loss_or_gradient_that_is_not_finite_leaves_the_last_good_checkpoint(poison, monkeypatch):
    folder, compute_loss = train(pg, total_timesteps=240), pg.compute_loss
    with monkeypatch.context() as patch, pytest.raises(pg.RunError, match="not finite"):
        patch.setattr(pg, "compute_loss", lambda *x: (poison((out := compute_loss(*x))[0]), *out[1:]))
        resume(pg, folder, total_timesteps=600)
    assert_same_run(resume(pg, folder), train(pg))


@pytest.mark.parametrize("script", [pg, hqca])
def test_a_script_and_the_task_files_alone_train_on_a_task_in_the_current_folder(script):
    Path("copy").mkdir()
    for file in (script.__file__, *ROOT.glob("*envs.py")):
        shutil.copy(file, "copy")
    shutil.copy(ROOT / "tests/my_tasks.py", ".")
    flags = "--env my_tasks:Toy-v0 --env-kwargs longest=1 obs=grey --total-timesteps 1e2 --num-envs 5 --hidden-size 8"
    done = subprocess.run(
        [sys.executable, f"copy/{script.__name__}.py", *flags.split()], capture_output=True, text=True
    )
    assert re.search(r"^score 1\.000 .*runs/my_tasks_Toy-v0__", done.stdout, re.M), done.stderr
    assert "step/s" in done.stderr and "score=1.000" in done.stderr
    assert len(list(Path("runs").glob("*/source/0/my_tasks.py"))) == 1
