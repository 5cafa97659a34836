"""The run folder: what it holds, resuming, and refusals."""

import errno
import fcntl
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import programs
import pytest
import torch
from conftest import ROOT, checkpoint, contents, copy_of, metrics, resume, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hqca
import pg


def assert_same_run(folder, expected):
    rows = metrics(expected)
    assert metrics(folder) == rows
    torch.testing.assert_close(checkpoint(folder)["agent"], checkpoint(expected)["agent"], rtol=0, atol=0)
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload().Scalars("charts/episodic_return")
    assert [event.step for event in events] == [row["global_step"] for row in rows]


@pytest.mark.parametrize("env", ["hvktd", "rktd", "combinatorial"])
def test_a_run_writes_its_settings_source_and_rows(script, env, capsys):
    folder = train(script, env=env, seed=3, optimizer="adam", layer_norm=True)
    assert folder.parent == Path("runs") and folder.name.startswith(f"{env}__{script.__name__}__3__")
    about, last = json.loads((folder / "args.json").read_text()), metrics(folder)[-1]
    assert (about["format"], about["args"]["env"], about["versions"]["torch"]) == (5, env, torch.__version__)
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
    assert b"|seed|`3`|" in board.Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    first_line = capsys.readouterr().out.splitlines()[0]
    assert first_line == f"{script.__name__}.py on cpu, task {env} (sees 5×5×3 pixels), folder {folder}"


def test_the_last_line_is_the_mean_of_many_episodes_with_their_count(capsys):
    folder = train(pg, env="my_tasks:Cue-v0", num_envs=16, total_timesteps=1600, learning_rate=0)
    score, count = re.search(r"score (\S+) over the last (\d+) episodes", capsys.readouterr().out).groups()
    assert int(count) == 400 and float(score) == pytest.approx(0.5, abs=0.06)
    assert float(score) == pytest.approx(sum(row["score"] for row in metrics(folder)[-25:]) / 25, abs=6e-4)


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
    threads = checkpoint("killed")["args"]["num_threads"]  # the command line's choice
    assert_same_run(resume(hqca, "killed"), train(hqca, total_timesteps=4800, num_threads=threads))


def test_a_kill_while_saving_leaves_the_checkpoint_before(monkeypatch):
    folder, expected = train(pg, total_timesteps=240), train(pg)

    def half_written(_, file):
        file.write(b"PK")
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(torch, "save", half_written)
        resume(pg, folder, total_timesteps=600)
    assert_same_run(resume(pg, folder, total_timesteps=600), expected)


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


def test_a_log_that_is_added_midway_moves_no_column():
    folder = train(programs.script(copy_of("pg", "a/mine.py")), total_timesteps=240)
    edit = "    baseline = values\n", '    baseline = values\n    logs["mean"] = values.mean()\n'
    resume(programs.script(copy_of("pg", "b/mine.py", edit)), folder, total_timesteps=600)
    assert metrics(folder) == metrics(train(pg))


def test_a_run_folder_is_never_written_over():
    folder = train(pg)
    with filelock.FileLock(folder / ".lock"):
        before = contents(folder)
        for attempt, cause in [
            (lambda: train(pg, run_dir=folder), "not empty"),
            (lambda: resume(pg, folder), "is locked"),
            (lambda: resume(hqca, folder), "from pg.py"),
            (lambda: resume(pg, folder, learning_rate=0.5), "cannot change --learning-rate"),
            (lambda: resume(pg, folder, total_timesteps=5), "cannot lower"),
        ]:
            with pytest.raises(pg.RunError if cause != "from pg.py" else hqca.RunError, match=cause):
                attempt()
        assert contents(folder) == before


@pytest.mark.filterwarnings("ignore:flock")
def test_a_disk_without_flock_trains_and_names_the_lock_that_was_left(monkeypatch):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", missing)
    folder = resume(pg, train(pg, total_timesteps=120), total_timesteps=240)
    (folder / ".lock").write_text("12345\nanother-node\n")
    with pytest.raises(pg.RunError, match=r"no flock: delete \.lock"):
        resume(pg, folder)
    (folder / ".lock").unlink()
    assert_same_run(resume(pg, folder, total_timesteps=600), train(pg))


@pytest.mark.parametrize("damage", ["cut short", "one bit", "empty"])
def test_a_damaged_checkpoint_is_refused(damage):
    folder = train(pg)
    data = bytearray((folder / "checkpoint.pt").read_bytes())
    data[data.index(checkpoint(folder)["agent"]["lstm.weight_hh"].numpy().tobytes())] ^= damage == "one bit"
    (folder / "checkpoint.pt").write_bytes(data[: {"cut short": 5000, "empty": 0}.get(damage)])
    before = contents(folder)
    with pytest.raises(pg.RunError, match="damaged"):
        resume(pg, folder)
    assert contents(folder) == before


@pytest.mark.parametrize("poison", [lambda loss: loss * torch.nan, lambda loss: (loss - loss).sqrt()])
def test_a_loss_or_gradient_that_is_not_finite_leaves_the_last_good_checkpoint(poison, monkeypatch):
    folder, compute_loss = train(pg, total_timesteps=240), pg.compute_loss
    with monkeypatch.context() as patch, pytest.raises(pg.RunError, match="not finite"):
        patch.setattr(pg, "compute_loss", lambda *x: (poison((out := compute_loss(*x))[0]), *out[1:]))
        resume(pg, folder, total_timesteps=600)
    assert_same_run(resume(pg, folder), train(pg))


def test_a_script_and_envs_alone_train_on_a_task_in_the_current_folder(script):
    Path("copy").mkdir()
    for file in (script.__file__, ROOT / "envs.py"):
        shutil.copy(file, "copy")
    shutil.copy(ROOT / "tests/my_tasks.py", ".")
    flags = "--env my_tasks:Toy-v0 --env-kwargs longest=1 obs=grey --total-timesteps 1e2 --num-envs 5 --hidden-size 8"
    done = subprocess.run(
        [sys.executable, f"copy/{script.__name__}.py", *flags.split()], capture_output=True, text=True
    )
    assert "score 1.000 over the last 100 episodes: runs/my_tasks_Toy-v0__" in done.stdout, done.stderr
    assert "step/s" in done.stderr and "score=1.000" in done.stderr
    assert len(list(Path("runs").glob("*/source/0/my_tasks.py"))) == 1
