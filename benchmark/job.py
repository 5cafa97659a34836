"""One run of a sweep. sweep.py starts this same command line on this machine and on Slurm.

    python benchmark/job.py FOLDER COMMIT THREADS SCRIPT FLAG...

It waits until no other job has the folder, and then starts the run, or resumes it if it has a checkpoint.
"""

import atexit
import os
import runpy
import sys
from pathlib import Path

from filelock import FileLock, Timeout

THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
END = "end of job"  # the last line of the log, unless the job is killed


def main(folder: str, commit: str, threads: str, script: str, *flags: str) -> None:
    atexit.register(print, END, file=sys.stderr)  # this follows the script's error, if there is one
    os.environ.update(dict.fromkeys(THREADS, threads))  # or NumPy starts a thread for every core in every job
    os.environ.setdefault("TQDM_MININTERVAL", "30")  # the progress bar goes to a log file
    # The script imports from its own folder, as under `python SCRIPT`. A copy with no envs.py gets the clone's.
    sys.path[:1] = [str(Path(script).parent), str(Path(__file__).resolve().parents[1])]
    lock = FileLock(Path(folder, ".job"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print("\nwaiting for another job that has this folder", flush=True)
    with lock:
        print(f"\ncommit {commit}", flush=True)
        resume = ["--resume"] if Path(folder, "checkpoint.pt").exists() else []
        sys.argv = [script, *flags, "--run-dir", folder, *resume]
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
