"""Train scripts × tasks × seeds, on local cores, local GPUs or Slurm.

    python benchmark/sweep.py --scripts pg qca "pg --noise-scale 0" --envs rktd --seeds 1 2 3 --total-timesteps 1e7

Flags that the sweep does not know go to every script. Run again, it skips what is finished and resumes the rest.
"""

import hashlib
import json
import math
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any

import joblib
import tyro
from folders import MACHINE, NO_SOURCE, ROOT, SCRIPTS, fingerprint, read_rows, read_run, writable
from programs import envs, one_line, script

THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")  # NumPy's


@dataclass
class Sweep:
    """Train scripts × tasks × seeds. Any other flag goes to every script."""

    scripts: tuple[str, ...] = SCRIPTS  # names or paths; each may carry flags of its own, in quotes: "qca --kappa 0"
    envs: tuple[str, ...] = tuple(envs.TASKS)  # tasks
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)  # tune on 1000 and up, and report on others
    out: Path = Path("runs/sweep")  # holds a folder and a .log for each run
    same_program: bool = False  # count runs from before an edit of the code, which you vouch changes nothing
    jobs: int | None = None  # runs at a time; None is one for each of --gpus, else each usable core (Slurm: 256)
    gpus: tuple[int, ...] = ()  # local GPUs to share the runs among; with none, local runs use the CPU
    slurm: str | None = None  # a partition: submit the runs there as one job array, and wait for them
    slurm_minutes: int = 240  # each job's time limit; a run that needs longer is requeued
    slurm_options: tuple[str, ...] = ()  # further sbatch options as name=value: gres=gpu:1 account=lab


@dataclass
class Job:
    argv: list[str]  # the script's path and its flags
    args: dict[str, Any]  # the settings, as args.json will have them
    program: str
    commit: str
    folder: Path = Path()

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def experiment(self) -> str:
        return experiment(Path(self.argv[0]).stem, self.args)

    @property
    def cores(self) -> int:
        return max(self.args["num_threads"], self.args["num_workers"])  # the agent and its workers take turns

    def finished(self) -> bool:
        rows = read_rows(self.folder)
        return bool(rows) and rows[-1]["global_step"] >= self.args["total_timesteps"]

    def start(self) -> list[str]:
        """Note the commit in the log, and give the command that starts or resumes the run."""
        with self.log.open("a") as log:
            print(f"\ncommit {self.commit}", file=log)
        return [*self.argv, "--run-dir", str(self.folder), *["--resume"] * (self.folder / "checkpoint.pt").exists()]

    def __call__(self) -> None:
        """A Slurm job. It trains in this process, so that submitit's handlers get the signals."""
        sys.argv = self.start()
        sys.stdout = sys.stderr = self.log.open("a", buffering=1)
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        if Path(sys.argv[0]).with_name("envs.py").exists():
            del sys.modules["envs"]  # the script's own, not the one that this file imported
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as stop:
            if not isinstance(stop.code, str):
                raise  # submitit leaves this way once it has requeued the job, which must not count as its result
            print(stop.code)

    def checkpoint(self) -> Any:
        """On Slurm's warning signal submitit requeues what this returns; the run goes on from its own checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def experiment(name: str, args: dict[str, Any]) -> str:
    """What two runs share if one is the other, or the other's beginning."""
    settings = {key: value for key, value in args.items() if key not in (*MACHINE, "total_timesteps")}
    numbers_alike = json.loads(json.dumps(settings), parse_int=float)
    return json.dumps([name, numbers_alike], sort_keys=True)


def plan(sweep: Sweep, flags: list[str]) -> list[Job]:
    """Every distinct run, with its flags checked."""
    described = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    jobs = {}
    for env, entry in product(sweep.envs, sweep.scripts):
        name, *own = [entry] if os.path.isfile(entry) else shlex.split(entry) or [""]
        module = script(name)
        argv = ["--env", env, "--num-threads", "1", *flags, *own]
        if {"--env", "--seed", "--run-dir", "--resume"} & {flag.split("=")[0] for flag in argv[2:]}:
            sys.exit("error: the sweep sets --env, --seed, --run-dir and --resume: use --envs, --seeds and --out")
        with one_line(module):
            args = module.SETTINGS.dump_python(module.parse(argv), mode="json")
            for seed in sweep.seeds:
                module.Args(seed=seed)
            task = module.envs.task_class(env)
            program = fingerprint([str(module.__file__), *module.envs.sources(env)])
        args["num_envs"] = args["num_envs"] or task.batch_size
        args["total_timesteps"] = math.ceil(args["total_timesteps"] or task.budget)
        argv = [str(module.__file__), *argv, "--total-timesteps", str(args["total_timesteps"])]
        for seed in sweep.seeds:
            job = Job(
                [*argv, "--seed", str(seed)], args | {"seed": seed}, program, described.stdout.strip() or "unknown"
            )
            jobs[job.experiment, job.program, job.args["total_timesteps"]] = job
    return sorted(jobs.values(), key=lambda job: sweep.seeds.index(job.args["seed"]))


def give_folders(jobs: list[Job], sweep: Sweep) -> None:
    """Give each job the run in --out that it can go on from, or else a new folder."""
    out = sweep.out.resolve()
    existing = {file.parent: read_run(file.parent) for file in sorted(out.glob("*/args.json"))}
    free: dict[str, list[Path]] = {}
    for folder, run in existing.items():
        free.setdefault(experiment(run["script"], run["args"]), []).append(folder)

    def fits(folder: Path, job: Job, exactly: bool) -> bool:
        run, asked = existing[folder], job.args["total_timesteps"]
        if not sweep.same_program and set(run["program"].split("+")) - {job.program, NO_SOURCE}:
            return False
        has, reached = run["args"]["total_timesteps"], run["curves"].get("global_step", [0])[-1]
        return has == asked if exactly else has < asked or reached >= asked

    for exactly, job in product((True, False), jobs):  # runs with the very budget are claimed first
        folders = [folder for folder in free.get(job.experiment, []) if fits(folder, job, exactly)]
        if folders and job.folder == Path():
            job.folder = folders[0]
            free[job.experiment].remove(job.folder)
    if unkept := sum(NO_SOURCE in existing[job.folder]["program"] for job in jobs if job.folder in existing):
        print(f"{unkept} runs are from an earlier release, which kept no source; they count as they are")
    new = [job for job in jobs if job.folder == Path()]
    if edited := sum(any(existing[f]["program"] != job.program for f in free.get(job.experiment, [])) for job in new):
        print(f"the code has changed since {edited} runs: they are kept, and trained anew (see --same-program)")
    for job in new:
        identity = experiment(Path(job.argv[0]).stem, job.args | {"seed": 0}), job.program, job.args["total_timesteps"]
        digests = (hashlib.sha256(repr((identity, i)).encode()).hexdigest()[:8] for i in count())
        names = (f"{job.args['env'][:80]}__{job.args['exp_name'][:80]}__{d}__{job.args['seed']}" for d in digests)
        job.folder = next(path for name in names if (path := out / re.sub(r"[^\w-]", "_", name)) not in existing)


def run_locally(jobs: list[Job], sweep: Sweep) -> None:
    devices = [f"cuda:{gpu}" for gpu in sweep.gpus] or ["cpu"]
    slots = sweep.jobs or len(sweep.gpus) or max(joblib.cpu_count() // max(job.cores for job in jobs), 1)
    free = [devices[slot % len(devices)] for slot in range(min(slots, len(jobs)))]
    waiting = list(jobs)
    running: dict[subprocess.Popen, tuple[Job, str]] = {}
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))  # for a copy with no envs.py
    try:
        while waiting or running:
            while waiting and free:
                job, device = waiting.pop(0), free.pop(0)
                path, *flags = job.start()
                variables = dict.fromkeys(THREADS, str(job.args["num_threads"]))
                variables |= {"TQDM_MININTERVAL": "30", "PYTHONPATH": search_path}
                with job.log.open("a") as log:  # a --device among the flags comes later, and so wins
                    command = [sys.executable, path, "--device", device, *flags]
                    running[subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)] = job, device
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                job, device = running.pop(process)
                free.append(device)
                print("done  " if job.finished() else "FAILED", job.folder.name, flush=True)
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()


def run_on_slurm(jobs: list[Job], sweep: Sweep) -> None:
    import submitit

    threads = max(job.args["num_threads"] for job in jobs)
    needs = {"requeue": True, "cpus-per-task": max(job.cores for job in jobs)}
    executor = submitit.SlurmExecutor(sweep.out / "slurm", max_num_timeout=1000)
    executor.update_parameters(
        job_name="qca",
        partition=sweep.slurm,
        time=sweep.slurm_minutes,
        array_parallelism=sweep.jobs or 256,
        signal_delay_s=30,
        setup=[
            f"export PYTHONPATH={shlex.quote(str(ROOT / 'benchmark'))}${{PYTHONPATH:+:$PYTHONPATH}}",
            *(f"export {name}={threads}" for name in THREADS),
        ],
        additional_parameters=needs | dict(option.split("=", 1) for option in sweep.slurm_options),
    )
    submitted = executor.submit_array(jobs)
    array = submitted[0].job_id.split("_")[0]
    print(f"submitted Slurm array {array}; stopping this ends the waiting, not the jobs", flush=True)
    for slurm_job, job in zip(submitted, jobs, strict=True):
        if slurm_job.exception():
            with job.log.open("a") as log:
                print(f"\nSlurm job {slurm_job.job_id} failed: see {slurm_job.paths.stderr}", file=log)


def main(sweep: Sweep, flags: list[str]) -> None:
    if sweep.jobs is not None and sweep.jobs < 1:
        sys.exit("error: --jobs must be at least 1")
    if not all("=" in option for option in sweep.slurm_options):
        sys.exit("error: --slurm-options takes name=value")
    jobs = plan(sweep, flags)
    give_folders(jobs, sweep)
    due = [job for job in jobs if not job.finished()]
    print(f"{len(jobs)} runs, {len(jobs) - len(due)} finished already, in {sweep.out}", flush=True)
    if due:
        for job in due:
            writable(job.log)
        (run_on_slurm if sweep.slurm else run_locally)(due, sweep)
    failed = [job for job in due if not job.finished()]
    for job in failed:
        print(f"failed: {job.log}: {job.log.read_text(errors='replace').strip().splitlines()[-1]}", file=sys.stderr)
    if failed:
        sys.exit(f"error: {len(failed)} of {len(jobs)} runs failed")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main(*tyro.cli(Sweep, return_unknown_args=True))
    except KeyboardInterrupt:
        sys.exit("stopped: the same command goes on from here")
