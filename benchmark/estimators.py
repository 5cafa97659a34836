"""How good is each estimator's policy gradient? Bias, variance and mean squared error against the true gradient.

    python benchmark/estimators.py                    # bandits, with exact and with learned critics
    python benchmark/estimators.py --run-dir runs/…   # the policy in a checkpoint, on its own task

Figures are for one episode's gradient g, in units of the true gradient's squared length |∇|². Alignment is
⟨E g, ∇⟩ / |∇|², which is 1 without bias. `MSE, pooled` is the error of g's mean over as many episodes as the critic
learned from: a critic's error does not average out, so that is the comparison at equal data.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from programs import compute_loss, load_agent, one_line, play, script, script_of
from scipy import stats
from torch import Tensor

qca = script("qca")
Inverse = Callable[[np.ndarray], np.ndarray]  # a quantile function
Played = dict[str, Tensor]
Recipes = dict[str, tuple[str, dict[str, Any]]]  # label: (script, settings)

MEANS = np.array([0.0, 0.0, 1.0, 0.0])
NOISES: dict[str, Inverse] = {  # each has mean 0 and standard deviation 5
    "Gaussian": stats.norm(0, 5).ppf,
    "skewed": stats.expon(-5, 5).ppf,
    "coin": lambda level: np.where(level < 0.5, -5.0, 5.0),
}
LEARNED: Recipes = {
    "PG": ("pg", {}),
    "DRL": ("drl", {}),
    "CCA": ("cca", {}),
    "PG + reward model": ("pg_reward_model", {}),
    "QCA m=5": ("qca", {}),
    "QCA m=10": ("qca", {"num_quantiles": 10}),
    "HQCA m=10": ("hqca", {}),
    "FQCA m=5": ("fqca", {}),
    "FQCA m=10": ("fqca", {"num_quantiles": 10}),
    "FQF mean m=5": ("fqca", {"baseline": "mean"}),
}


@dataclass
class Estimators:
    """Measure each estimator's gradient bias, variance and mean squared error."""

    run_dir: Path | None = None  # a run whose policy to hold fixed; None is the bandits
    script: Path | None = None  # a script of your own to measure as well; with --run-dir, the run's
    fit: int = 200  # batches that each critic learns from
    batches: int = 100  # fresh batches to measure on (checkpoints only: on bandits the figures are integrals)
    num_envs: int = 128  # episodes in a batch
    repeats: int = 1  # critics to learn and average over (bandits only)
    learning_rate: float = 3e-3  # the critics', which falls linearly to 0
    seed: int = 1


def grid(n: int) -> np.ndarray:
    return (np.arange(n) + 0.5) / n


class Critic:
    """A script's own heads and loss, trained on the states and values of a policy that stays fixed."""

    def __init__(self, name: str, settings: dict[str, Any], like: Played, gamma: float) -> None:
        self.module = script(name)
        with one_line(self.module):
            self.args = self.module.Args(**settings | {"hidden_size": like["states"].shape[-1], "gamma": gamma})
        if "action_scale" not in settings:
            self.args.action_scale = 0.2  # a quantile critic learns sooner so
        self.agent = self.module.Agent(like["observations"].shape[2:], like["log_probs"].shape[-1], self.args)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), fused=True)

    def learn(self, played: Played, rate: float) -> None:
        loss = compute_loss(self.module, self.agent, played, self.args)[0]
        if loss.requires_grad:  # PG has no head of its own
            self.optimizer.param_groups[0]["lr"] = rate
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()

    @torch.no_grad()
    def advantage(self, played: Played) -> Tensor:
        return compute_loss(self.module, self.agent, played, self.args)[2]["advantage"]


def fit_critics(sample: Callable[[], Played], gamma: float, options: Estimators, own: Recipes) -> dict[str, Critic]:
    """One critic for each of our estimators and for the user's `own`, all from the same episodes."""
    with torch.no_grad():
        first = sample()
    critics = {label: Critic(*recipe, first, gamma) for label, recipe in (LEARNED | own).items()}
    for i in range(options.fit):
        with torch.no_grad():
            played = sample()
        for critic in critics.values():
            critic.learn(played, options.learning_rate * (1 - i / options.fit))
    return critics


def bandit_errors(advantages: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Alignment, bias² and variance for a uniform softmax policy's logits, from advantages [A, n] on a grid of luck."""
    probs = np.full(len(means), 1 / len(means))
    exact, scores = probs * (means - probs @ means), np.eye(len(means)) - probs
    mean = probs * advantages.mean(1) @ scores
    variance = probs @ (np.square(advantages).mean(1) * np.square(scores).sum(1)) - mean @ mean
    return np.array([mean @ exact, np.square(mean - exact).sum(), variance]) / (exact @ exact)


def exact_advantages(arms: Inverse, n: int = 10_000) -> dict[str, np.ndarray]:
    """Each estimator's advantages [A, n] under a uniform policy, when its critic knows the quantile functions."""
    returns = arms(grid(n))
    # VQCA (Appendix B): the quantile of the state's return, at the level that Z has under its own action.
    result = {"PG": returns - returns.mean(), "VQCA": returns - np.quantile(returns, grid(n))}
    probs = torch.full((len(returns),), 1 / len(returns))
    for m in (5, 10, 100):
        quantiles = torch.tensor(arms(grid(m)))
        level = qca.luck_level(quantiles.unsqueeze(1), torch.tensor(returns))
        result[f"QCA m={m}"] = returns - qca.luck_baseline(quantiles, probs, level).numpy()
    return result


def learned_advantages(arms: Inverse, options: Estimators, n: int = 2000) -> dict[str, np.ndarray]:
    """The same with the scripts' critics, learned from samples; V is exact."""
    state, returns = torch.randn(32) / 4, arms(grid(n))
    count = len(returns)

    def episodes(actions: Tensor, rewards: np.ndarray) -> Played:
        ones = torch.ones(1, len(actions))
        return {
            "observations": torch.zeros(2, len(actions), 1),
            "states": state.expand(*ones.shape, -1),
            "log_probs": torch.zeros(1, len(actions), count).log_softmax(-1),
            "values": returns.mean() * ones,
            "actions": actions[None],
            "rewards": torch.tensor(rewards).float()[None],
            "mask": ones.bool(),
        }

    def sample() -> Played:
        actions, draws = torch.randint(count, (options.num_envs,)), torch.randint(n, (options.num_envs,))
        return episodes(actions, returns[actions.numpy(), draws.numpy()])

    every = episodes(torch.arange(count).repeat_interleave(n), returns.ravel())
    critics = fit_critics(
        sample, 1, options, {options.script.name: (str(options.script), {})} if options.script else {}
    )
    return {label: critic.advantage(every).view(count, n).double().numpy() for label, critic in critics.items()}


def example_b2(level: np.ndarray) -> np.ndarray:
    """Two arms, uniform on ∓1 ± 0.01."""
    return np.array([[-1.0], [1.0]]) + 0.01 * (2 * level - 1)


def show(*labels: str, errors: np.ndarray, options: Estimators) -> None:
    _, bias, variance = errors
    figures = *errors, bias + variance / options.num_envs, bias + variance / (options.fit * options.num_envs)
    print("|", " | ".join([*labels, *(f"{round(x, 6):.3g}" for x in figures)]), "|", flush=True)


def header(*labels: str) -> None:
    names = *labels, "alignment", "bias²", "variance", "MSE, one batch", "MSE, pooled"
    print("|", " | ".join(names), "|\n" + "|---" * len(names) + "|")


def on_bandits(options: Estimators) -> None:
    header("noise", "critic", "estimator")
    for name, noise in NOISES.items():

        def arms(level: np.ndarray, noise: Inverse = noise) -> np.ndarray:
            return MEANS[:, None] + noise(level)

        for label, advantages in exact_advantages(arms).items():
            show(name, "exact", label, errors=bandit_errors(advantages, MEANS), options=options)
        fits = [learned_advantages(arms, options) for _ in range(options.repeats)]
        for label in fits[0]:
            errors = np.mean([bandit_errors(fit[label], MEANS) for fit in fits], 0)
            show(name, "learned", label, errors=errors, options=options)
    for label, advantages in exact_advantages(example_b2).items():
        show("Example B.2", "exact", label, errors=bandit_errors(advantages, np.array([-1, 1])), options=options)


def sampled_errors(estimates: Tensor, references: Tensor, batch_size: int) -> tuple[np.ndarray, float]:
    """Alignment, bias² and one episode's variance from K batches' gradients [K, D], and the alignment's standard error.

    Products of means leave out each batch's product with itself, so sampling noise is not taken for length or bias.
    """
    k = len(estimates)

    def product(x: Tensor, y: Tensor) -> float:
        return float(x.sum(0) @ y.sum(0) - (x * y).sum()) / (k * (k - 1))

    length, difference = product(references, references), estimates - references
    if length <= 0:
        sys.exit("error: the true gradient is too small to see in this many --batches")
    errors = product(estimates, references), product(difference, difference), batch_size * float(estimates.var(0).sum())
    return np.array(errors) / length, float((difference @ references.mean(0)).std()) / k**0.5 / length


def on_checkpoint(folder: Path, options: Estimators) -> None:
    """The gradient is the policy MLP's. The truth is PG's on the same episodes, with the task's noise taken out."""
    module = script_of(folder, options.script)
    args, agent, tasks = load_agent(folder, module, num_envs=options.num_envs)
    torch.manual_seed(options.seed)
    weights = [*agent.torso.parameters(), *agent.policy.parameters()]
    name = f"{module.SCRIPT}.py"
    own: Recipes = {name: (str(module.__file__), asdict(args))}
    critics = fit_critics(lambda: play(module, agent, tasks), args.gamma, options, own)
    discount = args.gamma if args.discount_gradient else 1
    gradients: dict[str, list[Tensor]] = {label: [] for label in ("noise-free PG", *critics, f"{name}, as trained")}
    for _ in range(options.batches):
        played = play(module, agent, tasks)
        advantages = {label: critic.advantage(played) for label, critic in critics.items()}
        advantages["noise-free PG"] = advantages["PG"] - qca.discounted_returns(played["noise"], args.gamma)
        with torch.no_grad():
            advantages[f"{name}, as trained"] = compute_loss(module, agent, played, args)[2]["advantage"]
        chosen = played["log_probs"].gather(-1, played["actions"].unsqueeze(-1)).squeeze(-1)
        weighted = chosen * played["mask"] * discount ** torch.arange(len(chosen)).unsqueeze(1)
        for label, advantage in advantages.items():
            parts = torch.autograd.grad((weighted * advantage).sum(0).mean(), weights, retain_graph=True)
            gradients[label].append(torch.cat([part.flatten() for part in parts]).double())
    header("estimator", "alignment's standard error")
    for label, estimates in gradients.items():
        errors, spread = sampled_errors(
            torch.stack(estimates), torch.stack(gradients["noise-free PG"]), options.num_envs
        )
        show(label, f"{spread:.2g}", errors=errors, options=options)


def main(options: Estimators) -> None:
    if min(options.fit, options.batches - 1, options.num_envs, options.repeats) < 1:
        sys.exit("error: --fit, --num-envs and --repeats must be at least 1, and --batches at least 2")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(options.seed)
    if options.run_dir:
        on_checkpoint(options.run_dir, options)
    else:
        on_bandits(options)


if __name__ == "__main__":
    main(tyro.cli(Estimators))
