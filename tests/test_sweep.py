"""benchmark/sweep.py."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import gymnasium
import luck
import plot
import psutil
import pytest
import sweep
from conftest import ROOT, copy_of, metrics, train

import pg

SMALL = ["--hidden-size", "8", "--num-envs", "2", "--device", "cpu"]
COMMAND = [sys.executable, ROOT / "benchmark/sweep.py", "--envs", "rktd", "--seeds", "1", "--out", "out", *SMALL]


def run_sweep(*scripts, steps=120, **settings):
    grid = sweep.Sweep(scripts, ("rktd",), (1,), Path("out"), **settings)
    sweep.main(grid, [*SMALL, "--total-timesteps", str(steps)])
    return sorted(file.parent for file in Path("out").glob("*/args.json"))


def planned(*scripts, flags=(), envs=("rktd",), seeds=(1,)):
    grid = sweep.Sweep(scripts, envs, seeds, Path("out"))
    jobs = sweep.plan(grid, list(flags))
    sweep.give_folders(jobs, grid)
    return jobs


def test_a_sweep_reports_a_failure_finishes_the_rest_then_skips_and_resumes(capsys):
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        run_sweep("pg --env-kwargs phases=1", "pg", steps=240)
    assert "phases must be" in capsys.readouterr().err
    (folder,) = run_sweep("pg", steps=240)
    assert "1 finished already" in capsys.readouterr().out
    assert run_sweep("pg", steps=600) == [folder]
    assert metrics(folder) == metrics(train(pg))


@pytest.mark.parametrize(
    ("entry", "cause"), [("pg --gamma 2", "--gamma"), ("pg --seed 2", "sets"), ("pq", "no script")]
)
def test_a_bad_entry_is_refused_before_any_run(entry, cause):
    with pytest.raises(SystemExit, match=cause):
        run_sweep("qca", entry)
    assert not Path("out").exists()


def test_other_settings_and_other_budgets_get_other_folders_inside_the_sweeps_own():
    entries = "qca", "qca --kappa 0", "qca --kappa 1", "qca --total-timesteps 5", "qca --exp-name ../a.b"
    jobs = planned(*entries, envs=("rktd", "combinatorial"), seeds=(1, 2))
    assert len({job.log for job in jobs}) == len(jobs) == 16  # κ = 1 is the default, and so the same run
    assert {job.folder.parent for job in jobs} == {Path("out").resolve()}
    assert {(job.args["total_timesteps"], job.args["gamma"]) for job in jobs} >= {(1.5e8, 0.9999), (1e8, 0.9)}


def test_a_budget_that_was_extended_can_be_asked_for_again_beside_the_longer_one():
    run_sweep("pg")
    run_sweep("pg", steps=240)
    assert sorted(len(metrics(folder)) for folder in run_sweep("pg", "pg --total-timesteps 240")) == [1, 2]


def test_an_entrys_task_arguments_join_the_sweeps():
    (job,) = planned("pg --env-kwargs b=2", flags=["--env-kwargs", "a=1"])
    assert job.args["env_kwargs"] == ["a=1", "b=2"]


def test_a_copy_anywhere_is_trained_anew_after_an_edit_but_not_after_a_comment(capsys):
    def edited(*edits):
        path = copy_of("pg", "my ideas/mine.py", *edits)
        sys.modules["programs"].load.cache_clear()
        return str(path)

    (first,) = run_sweep(edited())
    assert run_sweep(
        edited(("The mean over the steps", "The average over the steps"), ("import csv", "import csv  # x"))
    ) == [first]
    halved = edited(("baseline = values", "baseline = values / 2"))
    assert run_sweep(halved, same_program=True) == [first]
    assert len(run_sweep(halved)) == 2 and "the code has changed since 1 runs" in capsys.readouterr().out
    plot.main(plot.Plot((Path("out"),)))
    assert capsys.readouterr().out.count("| mine program=") == 2


def test_a_copy_with_its_own_envs_trains_on_a_users_batch_beside_one_of_ours():
    path = copy_of("pg", "elsewhere/mine.py")
    shutil.copy(ROOT / "envs.py", "elsewhere")
    shutil.copy(ROOT / "tests/my_tasks.py", ".")
    grid = sweep.Sweep(("pg", str(path)), ("my_tasks:Corridor",), (1,), Path("out"))
    sweep.main(grid, [*SMALL, "--total-timesteps", "24"])
    theirs, ours = sorted(file.parent for file in Path("out").glob("*/args.json"))
    assert metrics(theirs) == metrics(ours)
    luck.main(luck.Luck(theirs, path, episodes=2))


def test_a_job_asks_for_a_core_for_each_thread_or_worker():
    scripts = "pg", "drl --num-threads 2", "qca --num-threads 2 --num-workers 3"
    jobs = sweep.plan(sweep.Sweep(scripts, ("CartPole-v1",), (1,)), [])
    assert [job.cores for job in jobs] == [1, 2, 3]


def test_sigterm_ends_the_jobs_and_a_job_holds_numpys_threads():
    process = subprocess.Popen([*COMMAND, "--scripts", "pg", "--total-timesteps", "1e7"], stderr=subprocess.PIPE)
    while process.poll() is None and not list(Path("out").glob("*/args.json")):
        time.sleep(0.05)
    (job,) = psutil.Process(process.pid).children()
    variables = job.environ()
    process.terminate()
    assert b"stopped" in process.communicate()[1] and not job.is_running()
    assert variables["OPENBLAS_NUM_THREADS"] == variables["OMP_NUM_THREADS"] == "1"
    assert json.loads(next(Path("out").glob("*/args.json")).read_text())["args"]["num_threads"] == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_sweep_counts_the_cores_that_it_may_use(request, monkeypatch):
    cores, jobs, at_once = os.sched_getaffinity(0), planned("pg", "drl"), []
    request.addfinalizer(lambda: os.sched_setaffinity(0, cores))
    os.sched_setaffinity(0, [min(cores)])
    Path("out").mkdir()
    start = mock.Mock(side_effect=lambda *_, **__: mock.Mock(poll=lambda: 0))
    monkeypatch.setattr(sweep, "subprocess", mock.Mock(Popen=start))
    monkeypatch.setattr(sweep, "time", mock.Mock(sleep=lambda _: at_once.append(start.call_count)))
    sweep.run_locally(jobs, sweep.Sweep())
    assert at_once == [1, 2]


@pytest.fixture
def slurm_job(monkeypatch):
    monkeypatch.setattr(gymnasium, "register", lambda *_, **__: None)  # the job imports envs.py afresh
    for name in ("argv", "stdout", "stderr"):
        monkeypatch.setattr(sys, name, getattr(sys, name))  # the job takes these over
    monkeypatch.setitem(sys.modules, "envs", sys.modules["envs"])
    Path("out").mkdir()
    return planned("pg", flags=[*SMALL, "--total-timesteps", "120"])[0]


def test_a_requeued_slurm_job_resumes_its_run(slurm_job):
    slurm_job()
    slurm_job.argv += ["--total-timesteps", "240"]
    pickle.loads(pickle.dumps(slurm_job.checkpoint().function))()
    assert [row["global_step"] for row in metrics(slurm_job.folder)] == [120, 240]


def test_a_slurm_job_logs_a_refusal_but_lets_submitit_leave_for_a_requeue(slurm_job, monkeypatch):
    slurm_job.argv += ["--device", "cuda:99"]
    slurm_job()
    assert "no device" in slurm_job.log.read_text()
    monkeypatch.setattr(sweep.runpy, "run_path", lambda *args, **kwargs: sys.exit(-1))
    with pytest.raises(SystemExit):
        slurm_job()
