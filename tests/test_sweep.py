"""benchmark/sweep.py."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import plot
import pytest
import sweep
from conftest import ROOT, copy_of, metrics, python, train
from filelock import FileLock

import pg

SMALL = ["--hidden-size", "8", "--num-envs", "2", "--device", "cpu"]
COMMAND = [sys.executable, ROOT / "benchmark/sweep.py", "--envs", "rktd", "--seeds", "1", "--out", "out", *SMALL]


def folders(out="out"):
    return sorted(file.parent for file in Path(out).glob("*/args.json"))


def run_sweep(*scripts, steps=120, seeds=(1,), **settings):
    sweep.main(sweep.Sweep(scripts, ("rktd",), seeds, Path("out"), **settings), [*SMALL, f"--total-timesteps={steps}"])
    return folders()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.02)


def gated():
    """A copy of pg.py that creates the file `waiting` after its first checkpoints, and goes on once `go` exists."""
    pause = """            while len(rows) == 2 and not os.path.exists("go"):
                Path("waiting").touch()
                time.sleep(0.02)
            bar.set_postfix("""
    return str(copy_of("pg", "gated.py", ("            bar.set_postfix(", pause)))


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
    ("entry", "cause"),
    [
        ("pg --gamma 2", "gamma must be"),
        ("pg --seed 2", "the sweep sets"),
        ("pg --run_dir=a", "the sweep sets"),
        ("pq", "no script"),
        ("pg --exp-name it's", "No closing quotation"),
    ],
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
    assert job.args["env_kwargs"] == ("a=1", "b=2")


def test_a_copy_anywhere_is_trained_anew_after_an_edit_but_not_after_a_comment(capsys):
    (first,) = run_sweep(str(copy_of("pg", "my ideas/mine.py")))
    commented = ('"""The mean over', '"""The average over'), ("import csv", "import csv  # x")
    assert run_sweep(str(copy_of("pg", "my ideas/mine.py", *commented))) == [first]
    halved = str(copy_of("pg", "my ideas/mine.py", ("baseline = values", "baseline = values / 2")))
    assert run_sweep(halved, same_program=True) == [first]
    assert len(run_sweep(halved)) == 2 and "the code has changed since 1 runs" in capsys.readouterr().out
    plot.main(plot.Plot((Path("out"),)))
    assert capsys.readouterr().out.count("| mine program=") == 2


def test_a_copy_uses_the_envs_beside_it_and_ours_use_the_clones():
    copy_of("pg", "elsewhere/mine.py")
    copy_of("envs", "elsewhere/envs.py", ("150_000_000", "240"))
    command = f"benchmark/sweep.py --scripts elsewhere/mine.py 'pg --total-timesteps 120' --envs rktd {' '.join(SMALL)}"
    assert python(f"{command} --seeds 1 --out out").returncode == 0
    assert [len(metrics(folder)) for folder in folders()] == [2, 1]
    for folder, home in zip(folders(), (Path("elsewhere"), ROOT), strict=True):
        assert (folder / "source/0/envs.py").read_bytes() == (home / "envs.py").read_bytes()


def test_a_copy_with_a_path_among_its_settings_finds_its_run_again(capsys):
    path = str(copy_of("pg", "mine.py", ("    pg_coef:", '    data: Path = Path("a/b")\n    pg_coef:')))
    assert run_sweep(path) == run_sweep(path) and "1 finished already" in capsys.readouterr().out


def test_a_job_asks_for_a_core_for_each_thread_or_worker():
    scripts = "pg", "drl --num-threads 2", "qca --num-threads 2 --num-workers 3"
    jobs = sweep.plan(sweep.Sweep(scripts, ("CartPole-v1",), (1,)), [])
    assert [job.cores for job in jobs] == [1, 2, 3]


def test_a_damaged_run_is_named_and_mended_from_its_checkpoint_and_stops_no_other(capsys):
    (first,) = run_sweep("pg")
    expected = metrics(first)
    Path("out/foreign").mkdir()
    for path in (Path("out/foreign/args.json"), first / "metrics.csv"):
        path.write_text('{"format": 6, "scr')
    assert len(run_sweep("pg", seeds=(1, 2))) == 3 and metrics(first) == expected
    warnings = capsys.readouterr().err
    assert "foreign/args.json is damaged" in warnings and f"{first.name}/metrics.csv is damaged" in warnings


def test_sigterm_ends_the_running_job_and_starts_no_other():
    command = [*COMMAND, "--scripts", gated(), "pg", "--jobs", "1", "--total-timesteps", "600"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    wait_for(Path("waiting").exists, process)
    process.terminate()
    assert b"stopped" in process.communicate()[1]
    (folder,) = folders()
    with FileLock(folder / ".lock", timeout=0):
        assert len(metrics(folder)) == 2


def test_a_job_that_outlived_a_killed_sweep_is_waited_for():
    command = [*COMMAND, "--scripts", gated(), "--total-timesteps", "600"]
    killed = subprocess.Popen(command)
    try:
        wait_for(Path("waiting").exists, killed)
        killed.kill()
        again = subprocess.Popen(command)
        (log,) = Path("out").glob("*.log")
        wait_for(lambda: "waiting for another job" in log.read_text(errors="replace"), again)
    finally:
        Path("go").touch()
    assert again.wait() == 0 and [metrics(folder) for folder in folders()] == [metrics(train(pg))]


def test_a_job_that_is_killed_is_reported_as_killed(capsys):
    edit = "agent.step.fill_(step)", "os.kill(os.getpid(), 9)"
    with pytest.raises(SystemExit, match="1 of 1 runs failed"):
        run_sweep(str(copy_of("pg", "a.py", edit)))
    assert "was killed" in capsys.readouterr().err


def reporter(path):
    """A copy of pg.py that, when it is run, only prints what it was given."""
    report = 'print(json.dumps([sys.argv, os.environ["OPENBLAS_NUM_THREADS"]]))'
    return str(
        copy_of(
            "pg", path, ("import csv\n", f"import csv, json, os, sys\nif __name__ == '__main__': sys.exit({report})\n")
        )
    )


def test_each_gpu_gets_a_job_and_a_job_limits_numpys_threads():
    with pytest.raises(SystemExit, match="2 of 2 runs failed"):
        sweep.main(sweep.Sweep((reporter("a.py"),), ("rktd",), (1, 2), Path("out"), gpus=(3, 5)), ["--num-threads=2"])
    reports = [json.loads(log.read_text().splitlines()[-2]) for log in Path("out").glob("*.log")]
    assert sorted((argv[1:3], threads) for argv, threads in reports) == [
        (["--device", f"cuda:{i}"], "2") for i in (3, 5)
    ]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_sweep_counts_only_the_cores_that_it_may_use(request, capsys):
    cores = os.sched_getaffinity(0)
    request.addfinalizer(lambda: os.sched_setaffinity(0, cores))
    os.sched_setaffinity(0, [min(cores)])
    with pytest.raises(SystemExit):
        run_sweep(reporter("a.py"), seeds=(1, 2))
    assert "training 1 at a time" in capsys.readouterr().out


# Stand-ins for Slurm's commands. This sbatch runs each task of the array, and warns it of its time limit once.
SBATCH = f"""#!{sys.executable}
import os, signal, subprocess, sys, time
from pathlib import Path

Path("options").write_text("\\n".join(sys.argv[1:]))
Path("batch.sh").write_text(sys.stdin.read())
for task in range(2):
    variables = os.environ | dict(SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID=str(task))
    job = subprocess.Popen(["bash", "batch.sh"], env=variables)
    while job.poll() is None and (task > 0 or not os.path.exists("waiting")):
        time.sleep(0.02)
    if job.poll() is None:
        job.send_signal(signal.SIGUSR1)
        job.wait()
        Path("go").touch()
        if Path("requests").read_text() == "requeue 7_0\\n":
            subprocess.run(["bash", "batch.sh"], env=variables | dict(SLURM_RESTART_COUNT="1"))
"""


def install(monkeypatch, **commands):
    Path("bin").mkdir()
    for name, text in commands.items():
        Path("bin", name).write_text(text)
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")


def test_a_slurm_job_starts_in_a_fresh_process_and_resumes_after_a_requeue(monkeypatch):
    install(monkeypatch, sbatch=SBATCH, scontrol='#!/bin/sh\necho "$@" >> requests')
    out, name = Path("it's 100% $(touch oops)"), "a; touch oops `touch oops`"
    grid = sweep.Sweep((gated(), "pg"), ("rktd",), (1,), out, slurm="short", slurm_options=("comment=two words",))
    sweep.main(grid, [*SMALL, "--total-timesteps", "600", "--exp-name", name])
    assert [metrics(folder) for folder in folders(out)] == [metrics(train(pg))] * 2
    assert sorted(sorted(os.listdir(folder / "source")) for folder in folders(out)) == [["0"], ["0", "240"]]
    assert json.loads((folders(out)[0] / "args.json").read_text())["args"]["exp_name"] == name
    options = Path("options").read_text().splitlines()
    assert {"--partition=short", "--array=0-1%256", "--comment=two words"} <= set(options) and not Path("oops").exists()


def test_a_refused_submission_ends_the_sweep_with_slurms_reason(monkeypatch, capfd):
    install(monkeypatch, sbatch="#!/bin/sh\necho invalid partition >&2; exit 1")
    with pytest.raises(SystemExit, match="Slurm started none of the jobs"):
        run_sweep("pg", slurm="nowhere")
    assert "invalid partition" in capfd.readouterr().err
