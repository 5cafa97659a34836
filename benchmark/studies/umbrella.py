"""Score scripts on bsuite's umbrella_length, with bsuite's own task, regret and score. It needs `pip install bsuite`.

    python benchmark/studies/umbrella.py --scripts pg hqca --hidden-size 32 --learning-rate 2e-3 --jobs 2

Only an episode's first action matters. The last step pays ±1 for it, and every other step pays ±1 at random. A new
agent plays 10,000 episodes at each of 23 lengths, and the score is the share of lengths with a mean regret under 0.5.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
import tyro
from bsuite.environments.umbrella_chain import UmbrellaChain
from bsuite.experiments.umbrella_length import analysis
from bsuite.experiments.umbrella_length.sweep import NUM_EPISODES, SETTINGS
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from folders import SCRIPTS, writable
from programs import one_line, script

envs = script("pg").envs


@dataclass
class Options:
    """Score scripts on bsuite's umbrella_length. Any other flag goes to every script."""

    scripts: tuple[str, ...] = ("oracle", *SCRIPTS)  # names or paths; "oracle" is pg.py without the random rewards
    out: Path = Path("runs/umbrella.csv")  # the file for each script's total regret at each length
    distractors: bool = True  # show the observation's 20 random bits; without them the score is not bsuite's
    jobs: int = 1  # how many agents to train at a time, each in a process of its own


class Umbrella(envs.Batch):  # type: ignore[name-defined]
    """Copies of bsuite's chain. Each keeps its own count of regret, so the first, random batch counts too."""

    def __init__(self, num_envs: int, device: torch.device, chain_length: int, n_distractor: int, coins: bool) -> None:
        super().__init__(num_envs, device, obs_shape=(3 + n_distractor,), num_actions=2)
        self.chains = [UmbrellaChain(chain_length, n_distractor, np.random.randint(2**31)) for _ in range(num_envs)]
        self.horizon = chain_length
        self.coins = coins
        self.episodes = 0

    def begin(self) -> None:
        self.steps = [chain.reset() for chain in self.chains]
        self.episodes += self.num_envs

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        self.steps = [chain.step(action) for chain, action in zip(self.chains, actions.tolist(), strict=True)]
        over = self.tensor([step.last() for step in self.steps])
        return self.tensor([step.reward for step in self.steps]) * (over | self.coins), over

    def observe(self) -> Tensor:
        return torch.from_numpy(np.concatenate([step.observation for step in self.steps])).to(self.device)


def settings(name: str, flags: list[str], setting: dict[str, int]) -> tuple[ModuleType, Any]:
    """A script, and its settings for one of bsuite's chains."""
    module = script("pg" if name == "oracle" else name)
    pairs = [f"{key}={value}" for key, value in (setting | {"coins": name != "oracle"}).items()]
    task = ["--env", "umbrella:Umbrella", "--env-kwargs", *pairs]
    with one_line(module):
        args, _ = module.parse([*flags, *task, "--total-timesteps", str(NUM_EPISODES * setting["chain_length"])])
    if NUM_EPISODES % args.num_envs:
        sys.exit(f"error: --num-envs must divide bsuite's {NUM_EPISODES:,} episodes")
    return module, args


def total_regret(name: str, flags: list[str], setting: dict[str, int]) -> float:
    """The regret of a new agent of that script, summed over its episodes at one length."""
    module, args = settings(name, flags, setting)
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)
    with one_line(module):
        agent, tasks = module.build(args, {})
        optimizer = module.make_optimizer(agent, args)
        while tasks.task.episodes < NUM_EPISODES:
            agent.step.fill_(tasks.task.episodes * tasks.horizon)
            if not module.update(agent, tasks, optimizer, args)["loss"].isfinite():
                sys.exit(f"error: {name}'s loss is not finite at length {tasks.horizon}")
    return sum(chain.bsuite_info()["total_regret"] for chain in tasks.task.chains)


def main(options: Options, flags: list[str]) -> None:
    if options.jobs < 1:
        sys.exit("error: --jobs must be at least 1")
    chains = [setting if options.distractors else setting | {"n_distractor": 0} for setting in SETTINGS]
    for name in options.scripts:
        settings(name, flags, chains[0])  # so that a mistake shows now, and not after the scripts before it
    out = writable(options.out)
    table = pd.DataFrame().rename_axis("chain_length")
    print("| script | score |\n|---|---|")
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    try:
        runs = {name: [pool.submit(total_regret, name, flags, chain) for chain in chains] for name in options.scripts}
        for name, futures in runs.items():
            for chain, future in zip(chains, futures, strict=True):
                table.loc[chain["chain_length"], name] = future.result()
                table.to_csv(out, float_format="%d")
            print(f"| {name} | {score(table[name]):.2f} |", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def score(regrets: pd.Series) -> float:
    """bsuite's score, from the total regret by chain length."""
    return analysis.score(regrets.reset_index(name="total_regret").assign(episode=NUM_EPISODES))


if __name__ == "__main__":
    main(*tyro.cli(Options, return_unknown_args=True))
