"""The scripts' pure functions against closed forms, NumPy and SciPy."""

import numpy as np
import pytest
import torch
from scipy import optimize, signal, stats

import hqca
import qca


def grid(m):
    return (np.arange(m) + 0.5) / m


def test_discounted_returns_equal_a_linear_filter_run_backwards():
    rewards = torch.randn(30, 4, dtype=torch.float64)
    expected = signal.lfilter([1], [1, -0.9], rewards.numpy()[::-1], axis=0)[::-1]
    np.testing.assert_allclose(qca.discounted_returns(rewards, 0.9), expected)


def minimiser(samples, m, kappa):
    def loss(q):
        q = torch.tensor(q, requires_grad=True)
        value = qca.quantile_loss(q.expand(len(samples), m), torch.tensor(samples), kappa).mean()
        return value.item(), torch.autograd.grad(value, q)[0].numpy()

    return optimize.minimize(loss, np.zeros(m), jac=True).x


def test_quantile_loss_is_least_at_the_quantiles_of_a_skewed_distribution():
    skewed = stats.expon(loc=-2)
    np.testing.assert_allclose(minimiser(skewed.ppf(grid(5000)), 5, 0), skewed.ppf(grid(5)), atol=0.01)


def test_huber_loss_pulls_the_quantiles_inwards():
    assert minimiser(stats.norm.ppf(grid(5000)), 5, 1)[0] == pytest.approx(-0.99, abs=0.01)  # the true one is −1.28


def test_quantile_loss_by_hand():
    quantiles, z = torch.tensor([-3.0, 0.5]), torch.tensor(0.0)  # levels 1/4 and 3/4
    assert qca.quantile_loss(quantiles, z, 0) == pytest.approx(3 / 4 + 0.5 / 4)
    assert qca.quantile_loss(quantiles, z, 2) == pytest.approx((3 - 1) / 4 + 0.5**2 / 4 / 4)


@pytest.mark.parametrize("m", [1, 2, 5, 32])
def test_level_and_baseline_equal_numpys_interpolation_in_both_tails_and_below_zero(m):
    quantiles = (torch.randn(300, 3, m, dtype=torch.float64) - 5).sort().values
    probs, z = torch.randn(300, 3).double().softmax(-1), 3 * torch.randn(300).double() - 5
    level = qca.luck_level(quantiles[:, 0], z)
    baseline = qca.luck_baseline(quantiles, probs, level)
    assert (z < quantiles[:, 0, 0]).any() and (z > quantiles[:, 0, -1]).any()
    for i in range(300):
        assert level[i] == pytest.approx(np.interp(z[i], quantiles[i, 0], grid(m)))
        each = [np.interp(level[i], grid(m), row) for row in quantiles[i]]
        assert baseline[i] == pytest.approx(probs[i].numpy() @ each)


def test_a_return_on_tied_quantiles_gets_a_level_uniform_over_the_tie():
    quantiles = torch.tensor([-1.0, 0, 0, 0, 2]).expand(5000, 5)
    level = qca.luck_level(quantiles, torch.zeros(5000))
    assert stats.kstest(level, stats.uniform(0.3, 0.4).cdf).pvalue > 0.01
    assert qca.luck_level(quantiles[:2], torch.tensor([-0.5, 1])).tolist() == pytest.approx([0.2, 0.8])
    assert qca.luck_level(torch.zeros(2, 5), torch.tensor([-1.0, 1])).tolist() == pytest.approx([0.1, 0.9])


ARMS = {
    "skewed": [stats.norm(-1, 3), stats.expon(-4, 2), stats.uniform(-6, 12)],
    "atoms": [stats.bernoulli(0.25), stats.bernoulli(0.5), stats.bernoulli(0.75)],
}
PROBS = np.array([0.2, 0.5, 0.3])


def advantages(arms, m, n=8000):
    """QCA's advantage [A, n] at n evenly spread returns of each arm, so that means are integrals."""
    quantiles = torch.tensor(np.array([arm.ppf(grid(m)) for arm in arms]))
    returns = torch.tensor(np.array([arm.ppf(grid(n)) for arm in arms]))
    level = qca.luck_level(quantiles.unsqueeze(1), returns)
    return (returns - qca.luck_baseline(quantiles, torch.tensor(PROBS), level)).numpy()


@pytest.mark.parametrize("arms", ARMS.values(), ids=ARMS)
def test_qca_gradient_is_unbiased_with_exact_quantiles(arms):
    """Proposition 3.1, for a softmax policy's logits."""
    means = np.array([arm.mean() for arm in arms])
    exact = PROBS * (means - PROBS @ means)
    errors = [np.abs(PROBS * advantages(arms, m).mean(1) @ (np.eye(3) - PROBS) - exact).max() for m in (3, 10, 128)]
    assert errors[-1] < 0.02 * np.abs(exact).max()
    assert errors[0] > errors[1] > errors[2]


def test_qca_removes_the_variance_that_proposition_3_2_says():
    arms = ARMS["skewed"]
    value = PROBS @ [arm.mean() for arm in arms]
    plain = PROBS @ [arm.var() + (arm.mean() - value) ** 2 for arm in arms]
    removed = np.mean((PROBS @ [arm.ppf(grid(100_000)) for arm in arms] - value) ** 2)
    errors = []
    for m in (4, 16, 128):
        advantage = advantages(arms, m)
        errors.append(abs(PROBS @ (advantage**2).mean(1) - (PROBS @ advantage.mean(1)) ** 2 - (plain - removed)))
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.002 * plain
    assert removed > 0.5 * plain


def test_shrinking_keeps_the_mean_over_actions_and_scales_their_differences():
    outputs = torch.tensor([[0.0, 10], [4, 30]])
    assert qca.shrink(outputs, 0.5).tolist() == [[1, 15], [3, 25]]
    assert torch.equal(qca.shrink(outputs, 1), outputs)


def test_hindsight_target_puts_one_minus_alpha_and_alpha_on_the_neighbouring_levels():
    quantiles = torch.tensor([0.0, 1, 3, 7]).expand(3, 4)
    target = hqca.level_weights(hqca.luck_level(quantiles, torch.tensor([1.5, -9, 9])), quantiles)
    assert target.tolist() == [[0, 0.75, 0.25, 0], [1, 0, 0, 0], [0, 0, 0, 1]]


def test_hindsight_level_is_the_mean_or_the_mode():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    assert hqca.hindsight_level(logits, "mean") == pytest.approx((0.1 + 0.6 + 1.5 + 2.8) / 8)
    assert hqca.hindsight_level(logits, "argmax") == 7 / 8
