"""The run folder: what it holds, resuming, and refusals."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import torch
from conftest import ROOT, metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cca
import hqca
import pg

SMALL = {"hidden_size": 8, "num_envs": 2, "total_timesteps": 600, "device": "cpu"}


def train(script=pg, **settings):
    return script.train(script.Args(**SMALL | settings))


def resume(folder, script=pg, **settings):
    return script.train(script.Args(run_dir=str(folder), resume=True, **settings))


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_run(folder, expected):
    rows = metrics(expected)
    assert metrics(folder) == rows
    torch.testing.assert_close(checkpoint(folder)["agent"], checkpoint(expected)["agent"], rtol=0, atol=0)
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload().Scalars("charts/episodic_return")
    assert [event.step for event in events] == [row["global_step"] for row in rows]


@pytest.mark.parametrize("env", ["hvktd", "rktd", "combinatorial"])
def test_a_run_writes_its_settings_rows_and_last_line(script, env, capsys):
    folder = train(script, env=env, seed=3, optimizer="adam", layer_norm=True)
    assert folder.parent == Path("runs") and folder.name.startswith(f"{env}__{script.__name__}__3__")
    about, last = json.loads((folder / "args.json").read_text()), metrics(folder)[-1]
    assert (about["format"], about["args"]["env"], about["versions"]["torch"]) == (3, env, torch.__version__)
    assert {"episodic_return", "score", "variance_ratio", "entropy", "value_loss"} < last.keys()
    assert last["global_step"] == checkpoint(folder)["step"] >= 600
    assert (last["variance_ratio"] == 1) == (script is pg)
    assert {"charts/SPS", "losses/policy_loss"} < set(EventAccumulator(str(folder)).Reload().Tags()["scalars"])
    line = capsys.readouterr().out
    assert line.startswith(f"score {last['score']:.3f}") and line.endswith(f"{folder}\n")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--env rktd", (0.9999, True, 0, 1e7)),
        ("--env combinatorial", (0.9, False, 0.45, 2e7)),
        ("--gamma 0.9999 --discount-gradient --explore-coef 0 --env combinatorial", (0.9999, True, 0, 2e7)),
    ],
)
def test_a_task_has_its_own_defaults_which_yield_to_flags_and_to_a_checkpoint(flags, expected, monkeypatch):
    small = "--hidden-size 8 --num-envs 2 --device cpu --run-dir run --total-timesteps"
    for line in (f"{flags} {small} 1", f"--env {flags.split()[-1]} {small} 500 --resume"):
        monkeypatch.setattr(sys, "argv", ["pg.py", *line.split()])
        runpy.run_path(pg.__file__, run_name="__main__")
        args = checkpoint("run")["args"]
        assert (args["gamma"], args["discount_gradient"], args["explore_coef"], args["explore_steps"]) == expected
    assert checkpoint("run")["step"] >= 500


def test_a_seed_gives_its_own_numbers_in_a_folder_of_its_own():
    first, again, other = train(seed=1), train(seed=1), train(seed=2)
    assert first != again and metrics(first) == metrics(again) != metrics(other)


def test_a_row_is_the_mean_of_the_batches_since_the_last(monkeypatch):
    batches = [row["episodic_return"] for row in metrics(train(total_timesteps=720))]
    monkeypatch.setattr(pg, "ROWS", 2)
    rows = [row["episodic_return"] for row in metrics(train(total_timesteps=720))]
    assert rows == pytest.approx([sum(batches[:3]) / 3, sum(batches[3:]) / 3])


@pytest.mark.parametrize("env", ["rktd", "CartPole-v1"])
def test_resuming_between_two_rows_gives_the_unbroken_run(script, env, monkeypatch):
    monkeypatch.setattr(script, "ROWS", 2)
    monkeypatch.setattr(script, "CHECKPOINT_SECONDS", 0)
    expected, rollout, calls = train(script, env=env), script.rollout, []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return rollout(*args)

    monkeypatch.setattr(script, "rollout", interrupted)
    with pytest.raises(SystemExit, match="130"):
        train(script, env=env, run_dir="broken")
    assert checkpoint("broken")["sums"]
    assert_same_run(resume("broken", script), expected)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_process_resumes_to_the_unbroken_run(how):
    settings = SMALL | {"total_timesteps": 3600}
    code = (
        "import hqca, signal; signal.signal(signal.SIGINT, signal.default_int_handler); hqca.CHECKPOINT_SECONDS = 0.3;"
        f"hqca.train(hqca.Args(run_dir={str(Path('killed').resolve())!r}, **{settings}))"
    )
    process = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (Path("killed/metrics.csv").exists() and len(lines("killed")) > 10):
        time.sleep(0.01)
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    assert_same_run(resume("killed", hqca), train(hqca, **settings))


def lines(folder):
    return (Path(folder) / "metrics.csv").read_text().splitlines()


def test_a_kill_while_saving_leaves_the_checkpoint_before(monkeypatch):
    folder, expected = train(total_timesteps=240), train()

    def half_written(_, file):
        file.write(b"PK")
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(torch, "save", half_written)
        resume(folder, total_timesteps=600)
    assert_same_run(resume(folder, total_timesteps=600), expected)


@pytest.mark.parametrize(
    ("name", "script", "hindsight"),
    [
        ("format-1/hqca-full", hqca, "full"),
        ("format-1/hqca-surprise", hqca, "surprise"),
        ("format-1/cca-full", cca, "full"),
        ("format-2/rktd__hqca__dbc84674__1", hqca, "full"),
        ("format-2/rktd__cca__668353a1__1", cca, "surprise"),
    ],
)
def test_a_run_folder_of_an_earlier_format_opens_whole_and_goes_on(name, script, hindsight):
    folder = shutil.copytree(ROOT / "tests" / name, "old")
    rows, before = metrics(folder), checkpoint(folder)
    assert metrics(resume(folder, script)) == rows
    after = checkpoint(folder)
    assert after["args"]["hindsight"] == hindsight
    for part in ("agent", "optimizer"):
        torch.testing.assert_close({key: after[part][key] for key in before[part]}, before[part], rtol=0, atol=0)
    *kept, added = metrics(resume(folder, script, total_timesteps=360))
    assert kept == rows and added.keys() == rows[0].keys()


def test_the_exploring_entropy_cost_falls_in_a_line_to_0_across_a_resume():
    folder = train(total_timesteps=240, pg_coef=0, vf_coef=0, ent_coef=0.1, explore_coef=0.4, explore_steps=480)
    rows = metrics(resume(folder, total_timesteps=720))  # 120 steps a batch
    assert [-row["loss"] / row["entropy"] for row in rows] == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1, 0.1])


def test_a_checkpoint_of_a_later_format_is_refused():
    folder = train()
    torch.save(checkpoint(folder) | {"format": pg.FORMAT + 1}, folder / "checkpoint.pt")
    with pytest.raises(SystemExit, match=f"format {pg.FORMAT + 1}"):
        resume(folder)


def test_resuming_a_finished_run_changes_nothing():
    assert_same_run(resume(train()), train())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "rktf"}, "unknown task 'rktf'"),
        ({"num_envs": 0}, "--num-envs"),
        ({"hidden_size": 10**6}, "--hidden-size"),
        ({"gamma": 1.5}, "--gamma"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"ent_coef": -1}, "--ent-coef"),
        ({"explore_steps": 0}, "--explore-steps"),
        ({"total_timesteps": 0}, "--total-timesteps"),
        ({"total_timesteps": float("inf")}, "--total-timesteps"),
        ({"seed": 2**32}, "--seed"),  # torch's CPU generator would replay seed 0
        ({"num_quantiles": 0}, "--num-quantiles"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"reward_noise": 1}, "are for Gymnasium"),
        ({"env": "CartPole-v1", "noise_scale": 0}, "--noise-scale is for"),
        ({"resume": True}, "needs --run-dir"),
        ({"resume": True, "run_dir": "typo"}, "missing"),
    ],
)
def test_bad_settings_get_one_line_and_write_nothing(settings, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause) as refusal:
        train(hqca, **settings)
    assert "\n" not in str(refusal.value) and not list(tmp_path.iterdir())


def test_a_run_folder_is_never_written_over():
    folder = train()
    with filelock.FileLock(folder / ".lock"):
        before = contents(folder)
        for attempt, cause in [
            (lambda: train(run_dir=str(folder)), "not empty"),
            (lambda: train(run_dir=str(folder / "args.json")), "cannot use"),
            (lambda: resume(folder), "running process"),
            (lambda: resume(folder, hqca), "from pg.py"),
            (lambda: resume(folder, learning_rate=0.5), "cannot change --learning-rate"),
            (lambda: resume(folder, total_timesteps=5), "cannot lower"),
        ]:
            with pytest.raises(SystemExit, match=cause):
                attempt()
        assert contents(folder) == before


@pytest.mark.parametrize("damage", ["cut short", "one bit", "empty"])
def test_a_damaged_checkpoint_is_refused(damage):
    folder = train()
    data = bytearray((folder / "checkpoint.pt").read_bytes())
    data[data.index(checkpoint(folder)["agent"]["lstm.weight_hh"].numpy().tobytes())] ^= damage == "one bit"
    (folder / "checkpoint.pt").write_bytes(data[: {"cut short": 5000, "empty": 0}.get(damage)])
    before = contents(folder)
    with pytest.raises(SystemExit, match="damaged"):
        resume(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("poison", [lambda loss: loss * torch.nan, lambda loss: (loss - loss).sqrt()])
def test_a_loss_or_gradient_that_is_not_finite_leaves_the_last_good_checkpoint(poison, monkeypatch):
    folder, compute_loss = train(total_timesteps=240), pg.compute_loss
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="not finite"):
        patch.setattr(pg, "CHECKPOINT_SECONDS", 0)
        patch.setattr(pg, "compute_loss", lambda *x: (poison((out := compute_loss(*x))[0]), *out[1:]))
        resume(folder, total_timesteps=600)
    assert_same_run(resume(folder), train())


def test_a_script_and_envs_alone_train_on_a_task_in_the_current_folder(script):
    Path("copy").mkdir()
    for file in (script.__file__, ROOT / "envs.py"):
        shutil.copy(file, "copy")
    shutil.copy(ROOT / "tests/my_tasks.py", ".")
    flags = "--env my_tasks:Toy-v0 --env-kwargs longest=1 obs=grey --total-timesteps 1e2 --num-envs 5 --hidden-size 8"
    done = subprocess.run(
        [sys.executable, f"copy/{script.__name__}.py", *flags.split()], capture_output=True, text=True
    )
    assert "after 100 steps: runs/my_tasks_Toy-v0__" in done.stdout, done.stderr
    assert "step/s" in done.stderr and "score=1.000" in done.stderr
