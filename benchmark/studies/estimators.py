"""Compare each estimator's policy gradient with the true gradient: its bias, variance and mean squared error (MSE).

    python benchmark/studies/estimators.py                    # on bandits, with exact and with learned critics
    python benchmark/studies/estimators.py --run-dir runs/…   # for the policy in a checkpoint, on its own task

The figures are for one episode's gradient g, divided by the true gradient's squared length |∇|². The alignment is
⟨E g, ∇⟩ / |∇|², which is 1 if there is no bias. `MSE, pooled` is the error of the mean of g over as many episodes as
the critic learned from. A critic's error does not average out, so that column compares the estimators at equal data.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from scipy import stats
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from programs import basics, load_agent, one_line, reward_unit, script, script_of

Inverse = Callable[[np.ndarray], np.ndarray]  # a quantile function
Recipes = dict[str, tuple[str, dict[str, Any]]]  # for each label, a script and its settings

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

    run_dir: Path | None = None  # a run whose policy is held fixed; None measures on bandits
    script: Path | None = None  # a script of your own to measure as well; with --run-dir, the run's script
    fit: int = 200  # the number of batches that each critic learns from
    batches: int = 100  # with --run-dir, the number of fresh batches to measure on
    num_envs: int = 128  # the number of episodes in a batch
    repeats: int = 1  # on bandits, the number of critics to learn and to average over
    learning_rate: float = 3e-3  # the critics' learning rate, which falls linearly to 0
    seed: int = 1  # seeds the critics and the episodes


def grid(n: int) -> np.ndarray:
    return (np.arange(n) + 0.5) / n


class Played(NamedTuple):
    """A batch of the fixed policy's episodes."""

    episodes: Any  # as the policy's own script returned them
    outputs: tuple[Tensor, ...]  # the policy's states, log-probabilities and values
    last_observations: Tensor

    def episodes_for(self, module: ModuleType) -> Any:
        if isinstance(self.episodes, module.Episodes):
            return self.episodes
        fields = basics(self.episodes)
        if "next_observations" in module.Episodes._fields:
            fields.append(torch.cat([fields[0][1:], self.last_observations.unsqueeze(0)]))
        return module.Episodes(*fields)


class Critic:
    """A script's own critic and loss, trained on the states and values of a policy that stays fixed."""

    def __init__(self, name: str, settings: dict[str, Any], like: Played, gamma: float) -> None:
        self.module = script(name)
        states, log_probs, *_ = like.outputs
        with one_line(self.module):
            self.args = self.module.Args(**settings | {"hidden_size": states.shape[-1], "gamma": gamma})
        if "action_scale" not in settings:
            self.args.action_scale = 0.2  # a quantile critic learns sooner with this

        class FixedPolicy(self.module.Agent):  # type: ignore[name-defined]
            def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
                return self.outputs

        self.agent = FixedPolicy(like.last_observations.shape[1:], log_probs.shape[-1], self.args)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), fused=True)

    def compute_loss(self, played: Played) -> Any:
        own = isinstance(played.episodes, self.module.Episodes)
        self.agent.outputs = played.outputs if own else played.outputs[:3]  # a copy's `forward` may return more
        return self.module.compute_loss(self.agent, played.episodes_for(self.module), self.args)

    def learn(self, played: Played, rate: float) -> None:
        loss = self.compute_loss(played)[0]
        if loss.requires_grad:  # PG has no network of its own to train
            self.optimizer.param_groups[0]["lr"] = rate
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()

    @torch.no_grad()
    def advantage(self, played: Played) -> Tensor:
        return self.compute_loss(played)[2]["advantage"]


def fit_critics(sample: Callable[[], Played], gamma: float, options: Estimators, own: Recipes) -> dict[str, Critic]:
    """Train one critic for each of our estimators and for the user's `own`, all on the same episodes."""
    sample = torch.no_grad()(sample)
    first = sample()
    critics = {label: Critic(*recipe, first, gamma) for label, recipe in (LEARNED | own).items()}
    for i in range(options.fit):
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
    qca = script("qca")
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
    """The same advantages with the scripts' critics, which are learned from samples. The value V is exact."""
    module = script(options.script or "pg")
    state, returns = torch.randn(32) / 4, torch.tensor(arms(grid(n)), dtype=torch.float32)
    count = len(returns)
    player = module.Agent((1,), count, module.Args(hidden_size=len(state)))
    player.policy[-1].weight.data.zero_()  # so that the bias is the policy's logits

    class Bandit(module.envs.Batch):  # type: ignore[name-defined]
        horizon = 1

        def __init__(self, draws: Tensor) -> None:
            super().__init__(len(draws), draws.device, (1,), count)
            self.draws = draws  # each copy's luck, as a place on the grid

        def begin(self) -> None:
            self.score = torch.zeros(self.num_envs)

        def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
            return returns[actions, self.draws], torch.ones_like(actions).bool()

        def observe(self) -> Tensor:
            return torch.zeros(self.num_envs, 1)

    def play(draws: Tensor, logits: Tensor) -> Played:
        """The actions are drawn from `logits`, but the critics are always told that the policy is uniform."""
        player.policy[-1].bias.data.copy_(logits)
        bandit, ones = Bandit(draws), torch.ones(1, len(draws))
        uniform = torch.zeros(*ones.shape, count).log_softmax(-1)
        outputs = state.expand(*ones.shape, -1), uniform, returns.mean() * ones
        return Played(module.rollout(player, bandit), outputs, bandit.observe())

    own: Recipes = {options.script.name: (str(options.script), {})} if options.script else {}
    critics = fit_critics(lambda: play(torch.randint(n, (options.num_envs,)), torch.zeros(count)), 1, options, own)
    each_arm = [play(torch.arange(n), logits) for logits in 100 * torch.eye(count)]
    return {
        label: torch.cat([critic.advantage(played) for played in each_arm]).double().numpy()
        for label, critic in critics.items()
    }


def example_b2(level: np.ndarray) -> np.ndarray:
    """The paper's Example B.2: two arms, whose returns are uniform on −1 ± 0.01 and on 1 ± 0.01."""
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
    """Measure the gradient of the policy's MLP. The truth is PG's on the same episodes, without the task's noise."""
    module = script_of(folder, options.script)
    args, agent, tasks = load_agent(folder, module, num_envs=options.num_envs)
    tasks.recording = True
    torch.manual_seed(options.seed)

    def play() -> Played:
        with one_line(module):
            episodes = module.rollout(agent, tasks)
        observations, _, rewards, _ = basics(episodes)
        return Played(episodes, agent(observations, rewards), tasks.observe())

    weights = [*agent.torso.parameters(), *agent.policy.parameters()]
    name = f"{module.SCRIPT}.py"
    critics = fit_critics(play, args.gamma, options, {name: (str(module.__file__), vars(args))})
    discount = args.gamma if args.discount_gradient else 1
    gradients: dict[str, list[Tensor]] = {label: [] for label in ("noise-free PG", *critics, f"{name}, as trained")}
    for _ in range(options.batches):
        played = play()
        advantages = {label: critic.advantage(played) for label, critic in critics.items()}
        noise = torch.stack([info["noise"] for info in tasks.infos[1:]]).float() / reward_unit(tasks)
        advantages["noise-free PG"] = advantages["PG"] - script("qca").discounted_returns(noise, args.gamma)
        with torch.no_grad():
            advantages[f"{name}, as trained"] = module.compute_loss(agent, played.episodes, args)[2]["advantage"]
        _, actions, _, mask = basics(played.episodes)
        chosen = played.outputs[1].gather(-1, actions.unsqueeze(-1)).squeeze(-1)
        weighted = chosen * mask * discount ** torch.arange(len(chosen)).unsqueeze(1)
        for label, advantage in advantages.items():
            parts = torch.autograd.grad((weighted * advantage).sum(0).mean(), weights, retain_graph=True)
            gradients[label].append(torch.cat([part.flatten() for part in parts]).double())
    tasks.close()
    header("estimator", "alignment's standard error")
    for label, estimates in gradients.items():
        errors, spread = sampled_errors(
            torch.stack(estimates), torch.stack(gradients["noise-free PG"]), options.num_envs
        )
        show(label, f"{spread:.2g}", errors=errors, options=options)


def main(options: Estimators) -> None:
    if min(options.fit, options.batches - 1, options.num_envs, options.repeats) < 1:
        sys.exit("error: --fit, --num-envs and --repeats must be at least 1, and --batches at least 2")
    if options.script:
        script(options.script)  # loaded first, so that it gets its own envs.py
    torch.manual_seed(options.seed)
    if options.run_dir:
        on_checkpoint(options.run_dir.expanduser(), options)
    else:
        on_bandits(options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    main(tyro.cli(Estimators))
