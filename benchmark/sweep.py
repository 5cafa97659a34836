"""Train scripts × tasks × seeds, on local cores, local GPUs or Slurm.

    python benchmark/sweep.py --scripts pg qca "pg --noise-scale 0" --envs rktd --seeds 1 2 3 --total-timesteps 1e7

Flags that the sweep does not know go to every script. Run again, it skips what is finished and resumes the rest.
"""

import hashlib
import json
import os
import queue
import re
import runpy
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import tyro
from folders import ADDED, MACHINE, ROOT, SCRIPTS, envs, read_rows, script, writable


@dataclass
class Sweep:
    """Train scripts × tasks × seeds. Any other flag goes to every script."""

    scripts: tuple[str, ...] = SCRIPTS  # each may carry flags of its own, in quotes: "qca --kappa 0"
    envs: tuple[str, ...] = tuple(envs.TASKS)  # tasks
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)  # tune on 1000 and up, and report on others
    out: Path = Path("runs/sweep")  # holds a folder and a .log for each run
    jobs: int | None = None  # runs at a time; None is one for each of --gpus, else each core (Slurm: 256)
    gpus: tuple[int, ...] = ()  # local GPUs to share the runs among; with none, local runs use the CPU
    slurm: str | None = None  # a partition: submit the runs there as one job array, and wait for them
    slurm_minutes: int = 240  # each job's time limit; a run that needs longer is requeued
    slurm_options: tuple[str, ...] = ()  # further sbatch options as name=value: gres=gpu:1 account=lab


@dataclass
class Run:
    argv: list[str]  # the script's path and its flags
    folder: Path
    total: float
    commit: str

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    def finished(self) -> bool:
        rows = read_rows(self.folder)
        return bool(rows) and rows[-1]["global_step"] >= self.total

    def start(self) -> list[str]:
        """Note the commit in the log, and give the command that starts or resumes the run."""
        with self.log.open("a") as log:
            print(f"\ncommit {self.commit}", file=log)
        return [*self.argv, "--run-dir", str(self.folder), *["--resume"] * (self.folder / "checkpoint.pt").exists()]

    def __call__(self) -> None:
        """A Slurm job. It trains in this process, so that submitit's handlers get the signals."""
        sys.argv = self.start()
        sys.stdout = sys.stderr = self.log.open("a", buffering=1)
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as stop:
            if not isinstance(stop.code, str):
                raise  # submitit leaves this way once it has requeued the job, which must not count as its result
            print(stop.code)

    def checkpoint(self) -> Any:
        """On pre-emption or time-out submitit requeues what this returns; the run goes on from its own checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def plan(sweep: Sweep, flags: list[str]) -> list[Run]:
    """Every run, with its flags checked. A digest in the folder's name keeps different settings apart."""
    described = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    runs = {}
    for seed, env, entry in product(sweep.seeds, sweep.envs, sweep.scripts):
        name, *own = shlex.split(entry) or [""]
        module = script(name)
        task = envs.TASKS.get(env, envs.Batch)
        argv = ["--env", env, "--seed", str(seed), *task.flags, *flags, *own]
        args = tyro.cli(module.Args, args=argv, prog=f"{module.__name__}.py")
        if (args.env, args.seed, args.run_dir, args.resume) != (env, seed, None, False):
            sys.exit(
                "error: the sweep sets --env, --seed, --run-dir and --resume itself: use --envs, --seeds and --out"
            )
        total = args.total_timesteps or task.budget
        unused = [key for key in ADDED if getattr(args, key, None) == ADDED[key]]  # so old folders keep their names
        left_out = (*MACHINE, *unused, "total_timesteps", "seed")
        settings = {key: value for key, value in asdict(args).items() if key not in left_out}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        folder = sweep.out.resolve() / re.sub(r"[^\w-]", "_", f"{env[:80]}__{module.__name__}__{digest}__{seed}")
        argv = [str(module.__file__), *argv, "--total-timesteps", str(total)]
        runs[folder] = Run(argv, folder, total, described.stdout.strip() or "unknown")
    return list(runs.values())


def run_locally(runs: list[Run], sweep: Sweep) -> None:
    devices = [f"cuda:{gpu}" for gpu in sweep.gpus] or ["cpu"]
    jobs = sweep.jobs or len(sweep.gpus) or os.cpu_count() or 1
    free: queue.Queue[str] = queue.Queue()
    for slot in range(jobs):
        free.put(devices[slot % len(devices)])

    def work(run: Run) -> None:
        device, (path, *flags) = free.get(), run.start()
        with run.log.open("a") as log:  # a --device among the flags comes later, and so wins
            command = [sys.executable, path, "--device", device, *flags]
            subprocess.run(command, stdout=log, stderr=log, env=os.environ | {"TQDM_MININTERVAL": "30"})
        free.put(device)
        print("done  " if run.finished() else "FAILED", run.folder.name, flush=True)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(work, runs))  # on Ctrl-C, map cancels the runs that have not started


def run_on_slurm(runs: list[Run], sweep: Sweep) -> None:
    import submitit

    executor = submitit.SlurmExecutor(sweep.out / "slurm", max_num_timeout=1000)
    executor.update_parameters(
        job_name="qca",
        partition=sweep.slurm,
        time=sweep.slurm_minutes,
        array_parallelism=sweep.jobs or 256,
        signal_delay_s=30,
        setup=[f"export PYTHONPATH={shlex.quote(str(ROOT / 'benchmark'))}${{PYTHONPATH:+:$PYTHONPATH}}"],
        additional_parameters={"requeue": True} | dict(option.split("=", 1) for option in sweep.slurm_options),
    )
    jobs = executor.submit_array(runs)
    print(f"submitted Slurm array {jobs[0].job_id.split('_')[0]}; Ctrl-C stops the waiting, not the jobs", flush=True)
    for job, run in zip(jobs, runs, strict=True):
        if job.exception():
            with run.log.open("a") as log:
                print(f"\nSlurm job {job.job_id} failed: see {job.paths.stderr}", file=log)


def main(sweep: Sweep, flags: list[str]) -> None:
    if sweep.jobs is not None and sweep.jobs < 1:
        sys.exit("error: --jobs must be at least 1")
    if not all("=" in option for option in sweep.slurm_options):
        sys.exit("error: --slurm-options takes name=value")
    runs = plan(sweep, flags)
    due = [run for run in runs if not run.finished()]
    print(f"{len(runs)} runs, {len(runs) - len(due)} finished already, in {sweep.out}", flush=True)
    if due:
        for run in due:
            writable(run.log)
        (run_on_slurm if sweep.slurm else run_locally)(due, sweep)
    failed = [run for run in due if not run.finished()]
    for run in failed:
        print(f"failed: {run.log}: {run.log.read_text(errors='replace').strip().splitlines()[-1]}", file=sys.stderr)
    if failed:
        sys.exit(f"error: {len(failed)} of {len(runs)} runs failed")


if __name__ == "__main__":
    try:
        main(*tyro.cli(Sweep, return_unknown_args=True))
    except KeyboardInterrupt:
        sys.exit("stopped: the same command goes on from here")
