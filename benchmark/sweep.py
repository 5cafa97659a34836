"""Train every combination of scripts, tasks and seeds, on local cores, local GPUs or Slurm.

    python benchmark/sweep.py --scripts pg qca "pg --noise-scale 0" --envs rktd --seeds 1 2 3 --total-timesteps 1e7

Flags that the sweep does not know go to every script. Run again, it skips finished runs and resumes the rest.
"""

import hashlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from itertools import count, cycle, islice, product
from pathlib import Path
from queue import SimpleQueue
from threading import Lock
from typing import Any

import joblib
import tyro
from folders import MACHINE, NO_SOURCE, ROOT, SCRIPTS, Damaged, fingerprint, read_rows, read_runs, writable
from job import END
from programs import find, in_own_process, one_line, script

# Slurm sends USR1 shortly before a job's time limit, and bash handles it at once only while it is in `wait`.
# The trap ends the run itself, since some clusters lose track of a process whose parent has ended.
SBATCH = """#!/bin/bash
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
trap 'kill $!; wait; ((SLURM_RESTART_COUNT < 1000)) && scontrol requeue $task' USR1
case $SLURM_ARRAY_TASK_ID in
{cases}
esac
wait $!
"""


@dataclass
class Sweep:
    """Train every combination of scripts, tasks and seeds. Any other flag goes to every script."""

    scripts: tuple[str, ...] = SCRIPTS  # names or paths; in quotes, each may have flags of its own: "qca --kappa 0"
    envs: tuple[str, ...] = ("hvktd", "rktd", "combinatorial")  # the tasks, as a script's --env names them
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)  # each script is trained on each task once with each seed
    out: Path = Path("runs/sweep")  # the folder that gets a run folder and a log file for each run
    same_program: bool = False  # reuse runs from before an edit of the code, if you know that it changes no result
    jobs: int | None = None  # how many runs at a time; None fills the cores or --gpus, and is 256 on Slurm
    gpus: tuple[int, ...] = ()  # the local GPUs to share the runs among; without any, local runs use the CPU
    slurm: str | None = None  # submit the runs to this Slurm partition as one job array, and wait for them
    slurm_minutes: int = 240  # each Slurm job's time limit; a run that needs longer is requeued and resumes
    slurm_options: tuple[str, ...] = ()  # more options for sbatch, each as name=value: gres=gpu:1 account=lab


@dataclass
class Job:
    script: Path
    flags: list[str]
    args: dict[str, Any]  # the settings, as args.json will have them
    program: str  # the fingerprint of the code
    folder: Path = Path()

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def experiment(self) -> str:
        return experiment(self.script.stem, self.args)

    @property
    def cores(self) -> int:
        return max(self.args["num_threads"], self.args["num_workers"])  # the agent and its workers take turns

    def finished(self) -> bool:
        try:
            rows = read_rows(self.folder)
        except Damaged:
            return False  # resuming writes the table again
        return bool(rows) and rows[-1]["global_step"] >= self.args["total_timesteps"]

    def command(self, commit: str, device: str) -> list[str]:
        """The command line that trains this run. A --device among the job's flags comes later, and so wins."""
        start = sys.executable, ROOT / "benchmark/job.py", self.folder, commit, self.args["num_threads"], self.script
        return [*map(str, start), "--device", device, *self.flags]


def experiment(name: str, args: dict[str, Any]) -> str:
    """A key that two runs share if they are the same run, or if one is the beginning of the other."""
    settings = {key: value for key, value in args.items() if key not in (*MACHINE, "total_timesteps")}
    numbers_alike = json.loads(json.dumps(settings, default=str), parse_int=float)
    return json.dumps([name, numbers_alike], sort_keys=True)


def jobs_of(path: Path, flags: list[str], sweep: Sweep) -> list[Job]:
    """One script's runs. The script itself parses and checks the flags."""
    if {"--env", "--seed", "--run-dir", "--resume"} & {flag.split("=")[0].replace("_", "-") for flag in flags}:
        sys.exit("error: the sweep sets --env, --seed, --run-dir and --resume: use --envs, --seeds and --out")
    module = script(path)
    jobs = []
    with one_line(module):
        for env in sweep.envs:
            args, _ = module.parse(["--env", env, *flags])
            args.total_timesteps = math.ceil(args.total_timesteps)
            program = fingerprint([path, *module.envs.sources(args.env)])
            for seed in sweep.seeds:
                own = ["--env", env, *flags, "--total-timesteps", str(args.total_timesteps), "--seed", str(seed)]
                jobs.append(Job(path, own, vars(replace(args, seed=seed)), program))
    return jobs


def plan(sweep: Sweep, flags: list[str]) -> list[Job]:
    """Every distinct run, with the first seed's runs first."""
    jobs = []
    for entry in sweep.scripts:
        try:
            name, *own = [entry] if os.path.isfile(entry) else shlex.split(entry) or [""]
        except ValueError as error:
            sys.exit(f"error: cannot read --scripts {entry!r}: {error}")
        path = find(name)
        if path.parent != ROOT and path.with_name("envs.py").exists():  # a process can import only one envs.py
            jobs += in_own_process(jobs_of, path, [*flags, *own], sweep)
        else:
            jobs += jobs_of(path, [*flags, *own], sweep)
    distinct = {(job.experiment, job.program, job.args["total_timesteps"]): job for job in jobs}
    return sorted(distinct.values(), key=lambda job: sweep.seeds.index(job.args["seed"]))


def give_folders(jobs: list[Job], sweep: Sweep) -> None:
    """Give each job a run in --out that it can go on from, or else a new folder."""
    out = sweep.out.resolve()
    existing = {Path(run["name"]): run for run in read_runs(out.glob("*/args.json"))}
    free: dict[str, list[Path]] = {}
    for folder, run in existing.items():
        free.setdefault(experiment(run["script"], run["args"]), []).append(folder)

    def fits(folder: Path, job: Job, exactly: bool) -> bool:
        run, asked = existing[folder], job.args["total_timesteps"]
        if not sweep.same_program and set(run["program"].split("+")) - {job.program, NO_SOURCE}:
            return False
        has, reached = run["args"]["total_timesteps"], run["curves"].get("global_step", [0])[-1]
        return has == asked if exactly else has < asked or reached >= asked

    for exactly, job in product((True, False), jobs):  # runs with exactly the same budget are claimed first
        folders = [folder for folder in free.get(job.experiment, []) if fits(folder, job, exactly)]
        if folders and job.folder == Path():
            job.folder = folders[0]
            free[job.experiment].remove(job.folder)
    if unkept := sum(NO_SOURCE in existing[job.folder]["program"] for job in jobs if job.folder in existing):
        print(f"{unkept} runs are from an earlier release, which kept no source; they count as they are")
    new = [job for job in jobs if job.folder == Path()]
    if edited := sum(any(existing[f]["program"] != job.program for f in free.get(job.experiment, [])) for job in new):
        print(f"the code has changed since {edited} runs: they are kept, and trained anew (see --same-program)")
    # A name depends only on the job, so a job finds its folder again even if args.json is missing or damaged.
    for job in new:
        identity = experiment(job.script.stem, job.args | {"seed": 0}), job.program, job.args["total_timesteps"]
        digests = (hashlib.sha256(repr((identity, i)).encode()).hexdigest()[:8] for i in count())
        names = (f"{job.args['env'][:80]}__{job.args['exp_name'][:80]}__{d}__{job.args['seed']}" for d in digests)
        job.folder = next(path for name in names if (path := out / re.sub(r"[^\w-]", "_", name)) not in existing)


def run_locally(jobs: list[Job], sweep: Sweep, commit: str) -> None:
    slots = sweep.jobs or len(sweep.gpus) or max(joblib.cpu_count() // max(job.cores for job in jobs), 1)
    slots = min(slots, len(jobs))
    print(f"training {slots} at a time", flush=True)
    free_devices: SimpleQueue[str] = SimpleQueue()
    for device in islice(cycle([f"cuda:{gpu}" for gpu in sweep.gpus] or ["cpu"]), slots):
        free_devices.put(device)
    processes = []
    starting = Lock()  # so that no process starts after the others were told to stop
    stopped = False

    def run(job: Job) -> Job:
        device = free_devices.get()
        try:
            with starting, job.log.open("a") as log:
                if stopped:
                    return job
                process = subprocess.Popen(job.command(commit, device), stdout=log, stderr=log)
                processes.append(process)
            process.wait()
            return job
        finally:
            free_devices.put(device)

    with ThreadPoolExecutor(slots) as pool:
        try:
            for future in as_completed([pool.submit(run, job) for job in jobs]):
                job = future.result()
                print("done  " if job.finished() else "FAILED", job.folder.name, flush=True)
        finally:
            with starting:
                stopped = True
            for process in processes:
                process.terminate()


def run_on_slurm(jobs: list[Job], sweep: Sweep, commit: str) -> None:
    commands = (f"{shlex.join(job.command(commit, 'auto'))} >> {shlex.quote(str(job.log))} 2>&1" for job in jobs)
    batch_script = SBATCH.format(cases="\n".join(f"{i}) {command} & ;;" for i, command in enumerate(commands)))
    messages = writable(sweep.out.resolve() / "slurm/messages").parent
    options = [
        "job-name=qca",
        f"partition={sweep.slurm}",
        f"array=0-{len(jobs) - 1}%{sweep.jobs or 256}",
        f"cpus-per-task={max(job.cores for job in jobs)}",
        f"time={sweep.slurm_minutes}",
        "signal=B:USR1@30",
        f"output={str(messages).replace('%', '%%')}/%A_%a.log",
        "open-mode=append",
        *sweep.slurm_options,
    ]
    print(f"Slurm's own messages go to {messages}; stopping this ends the waiting, not the jobs", flush=True)
    command = ["sbatch", "--wait", "--requeue", *(f"--{option}" for option in options)]
    subprocess.run(command, input=batch_script.encode())
    if not any(job.log.exists() for job in jobs):
        sys.exit("error: Slurm started none of the jobs")


def last_words(job: Job) -> str:
    lines = job.log.read_text(errors="replace").strip().splitlines() if job.log.exists() else []
    if not lines:
        return "the job did not start"
    return lines[-2] if lines[-1] == END else "the job was killed, as by scancel or for lack of memory"


def main(sweep: Sweep, flags: list[str]) -> None:
    if min(sweep.slurm_minutes, 1 if sweep.jobs is None else sweep.jobs) < 1:
        sys.exit("error: --jobs and --slurm-minutes must be at least 1")
    if not all("=" in option for option in sweep.slurm_options):
        sys.exit("error: --slurm-options takes name=value")
    if sweep.slurm and not shutil.which("sbatch"):
        sys.exit("error: --slurm needs Slurm's sbatch command, which is not on the PATH")
    sweep = replace(sweep, out=sweep.out.expanduser())
    jobs = plan(sweep, flags)
    give_folders(jobs, sweep)
    due = [job for job in jobs if not job.finished()]
    print(f"{len(jobs)} runs, {len(jobs) - len(due)} finished already, in {sweep.out}", flush=True)
    if due:
        for job in due:
            writable(job.log)
        # The shell makes a missing git an empty answer, and not an exception.
        git = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
        (run_on_slurm if sweep.slurm else run_locally)(due, sweep, git.stdout.strip() or "unknown")
    failed = [job for job in due if not job.finished()]
    for job in failed:
        print(f"failed: {job.log}: {last_words(job)}", file=sys.stderr)
    if failed:
        sys.exit(f"error: {len(failed)} of {len(jobs)} runs failed")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main(*tyro.cli(Sweep, return_unknown_args=True))
    except KeyboardInterrupt:
        sys.exit("stopped: the same command goes on from here")
