"""Steps a second and peak memory on RKTD, beside two peers and the machine's limit.

    python benchmark/speed.py          # the CPU
    python benchmark/speed.py --gpu    # the GPU tests, then eager against captured, at several batch sizes

The limit is the measured fp32 matrix-multiply rate over the matrix-multiply FLOPs of one step, forward and backward.
Each case runs in a process of its own; its speed is that of its median iteration.
"""

import multiprocessing
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro
from folders import ROOT, SCRIPTS, writable
from programs import script
from torch.utils.flop_counter import FlopCounterMode

PEERS = ("recurrent_ppo", "torch_ac_a2c")
STEPS = 60  # in an episode


@dataclass
class Speed:
    """Measure steps a second and peak memory on RKTD."""

    gpu: bool = False  # run the GPU tests and the GPU cases in place of the CPU's
    peers: bool = True  # include sb3-contrib and torch-ac, which pip install ".[peers]" brings
    seconds: float = 8  # how long to time each case
    out: Path | None = None  # where to write the table as well; with --gpu, None is benchmark/results/speed-gpu.md


class Case(NamedTuple):
    name: str
    width: int = 128
    num_envs: int = 256
    device: str = "cpu"
    graph: bool = False
    bf16: bool = False
    threads: int = 1


def median_time(work: Callable[[], Any], seconds: float, warm_up: int = 1) -> float:
    times: list[float] = []
    while len(times) < warm_up + 3 or sum(times[warm_up:]) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def matmul_rate(device: str) -> float:
    """FLOPs a second: the best of three sizes of square matrix."""
    torch.set_num_threads(1)
    rates = []
    for n in (256, 512, 1024) if device == "cpu" else (2048, 4096, 8192):
        x, out = torch.randn(2, n, n, device=device)
        rates.append(2 * n**3 / median_time(lambda: torch.mm(x, x, out=out)[0, 0].item(), 1))  # noqa: B023
    return max(rates)


def our_iteration(case: Case) -> Callable[[], Any]:
    module = script(case.name)
    args = module.Args(hidden_size=case.width, num_envs=case.num_envs, device=case.device, bf16=case.bf16)
    agent, tasks = module.build(args, {})
    optimizer = module.make_optimizer(agent, args)
    results = module.repeat(lambda: module.update(agent, tasks, optimizer, args), case.graph)
    return lambda: [value.item() for value in next(results).values()]  # as train() does


def flops_per_step(name: str, width: int) -> float:
    iteration = our_iteration(Case("pg" if name in PEERS else name, width, num_envs=2))
    with FlopCounterMode(display=False) as counter:
        iteration()
    return counter.get_total_flops() / (2 * STEPS)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Future:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments)


def measure(case: Case, seconds: float) -> tuple[float, float]:
    """Steps a second, and peak bytes: the whole process's on the CPU, the tensors' on a GPU."""
    torch.set_num_threads(case.threads)
    torch.set_flush_denormal(True)
    multiprocessing.set_start_method(None, force=True)  # importing torch-ac sets it, and fails if it is set
    iteration = (
        getattr(import_module("peers"), case.name)(case.num_envs, case.width)
        if case.name in PEERS
        else our_iteration(case)
    )
    speed = STEPS * case.num_envs / median_time(iteration, seconds, warm_up=1 if case.device == "cpu" else 5)
    if case.device == "cuda":
        return speed, torch.cuda.max_memory_allocated()
    return speed, peak_bytes()


def cases(options: Speed) -> list[Case]:
    if options.gpu:
        batches = [Case("hqca", 128, n, "cuda", True) for n in (1024, 4096, 16384)]
        return [Case(name, device="cuda", graph=graph) for name in SCRIPTS for graph in (False, True)] + batches
    names = [*SCRIPTS, *PEERS * options.peers]
    plain = [Case(name, width) for width in (128, 64) for name in names]
    faster = [Case(name, bf16=True) for name in SCRIPTS] + [Case(name, threads=2) for name in SCRIPTS]
    return [*plain, *faster, Case("hqca", num_envs=2560)]


def main(options: Speed) -> None:
    device, out = "cuda" if options.gpu else "cpu", options.out
    lines = [f"torch {torch.__version__}, {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, one thread."]
    failed = False
    if options.gpu:
        if not torch.cuda.is_available():
            sys.exit("error: --gpu needs a CUDA device, and torch sees none")
        command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py"]
        tests = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        failed = tests.returncode != 0
        print(tests.stdout)
        lines.append(f"{torch.cuda.get_device_name()}; GPU tests: {tests.stdout.splitlines()[-1]}.")
        out = out or ROOT / "benchmark/results/speed-gpu.md"
    elif options.peers and not all(map(find_spec, ("sb3_contrib", "torch_ac"))):
        sys.exit('error: the peers are not installed: pip install ".[peers]", or give --no-peers')
    if out:
        writable(out)
    rate = matmul_rate(device)
    lines += [f"Matrix multiplies run at {rate / 1e9:.0f} GFLOP/s.", ""]
    lines += ["| program | width | batch | steps/s | MFLOP/step | of the limit | peak MiB |", "|---" * 7 + "|"]
    print(*lines, sep="\n", flush=True)
    for case in cases(options):
        measured = in_own_process(measure, case, options.seconds)
        if measured.exception():  # one failure must not cost the other figures
            failed = True
            figures = f"failed: {repr(measured.exception())[:200]} | | | "
        else:
            speed, memory = measured.result()
            flops = flops_per_step(case.name, case.width)
            share = speed * flops / (rate * case.threads)
            figures = f"{speed:,.0f} | {flops / 1e6:.2f} | {share:.0%} | {memory / 2**20:,.0f}"
        name = case.name + " (graph)" * case.graph + " --bf16" * case.bf16 + " --num-threads 2" * (case.threads == 2)
        lines.append(f"| {name} | {case.width} | {case.num_envs} | {figures} |")
        print(lines[-1], flush=True)
    if out:
        out.write_text("\n".join(lines) + "\n")
    if failed:
        sys.exit("error: a test or a case failed")


if __name__ == "__main__":
    main(tyro.cli(Speed))
