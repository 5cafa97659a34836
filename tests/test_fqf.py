"""fqca.py's critic: learned fractions, and the luck level over uneven levels."""

import numpy as np
import pytest
import torch
from conftest import one_step_episodes
from scipy import integrate, optimize, special, stats

import fqca
import qca

POINTS = np.linspace(-8, 8, 20_001)
TWO_PEAKS = 0.3 * stats.norm(-3, 0.5).cdf(POINTS) + 0.7 * stats.norm(2, 0.5).cdf(POINTS)
INVERSES = {"skewed": stats.lognorm(1).ppf, "two peaks": lambda level: np.interp(level, TWO_PEAKS, POINTS)}


def midpoints(fractions):
    edges = np.r_[0, fractions, 1]
    return (edges[1:] + edges[:-1]) / 2


def wasserstein(inverse, fractions):
    """FQF's Eq. 1, by quadrature."""
    edges, middles = np.r_[0, fractions, 1], midpoints(fractions)
    total = 0
    for low, middle, high in zip(edges, middles, edges[1:], strict=False):
        total += integrate.fixed_quad(inverse, middle, high, n=400)[0]
        total -= integrate.fixed_quad(inverse, low, middle, n=400)[0]  # the two F⁻¹(midpoint) terms cancel
    return total


def slope(inverse, fractions):
    return fqca.fraction_gradient(torch.tensor(inverse(fractions)), torch.tensor(inverse(midpoints(fractions))))


def test_fraction_gradient_is_the_derivative_of_the_wasserstein_integral():
    inverse, fractions = INVERSES["skewed"], np.array([0.1, 0.45, 0.5, 0.8])
    nudges = 1e-4 * np.eye(4)
    numerical = [(wasserstein(inverse, fractions + h) - wasserstein(inverse, fractions - h)) / 2e-4 for h in nudges]
    np.testing.assert_allclose(slope(inverse, fractions), numerical, atol=2e-3)


@pytest.mark.parametrize("inverse", INVERSES.values(), ids=INVERSES)
def test_the_scripts_loss_learns_fractions_and_quantiles_that_beat_an_even_grid(inverse):
    """The proposal and the implicit function are trained together, from samples, by compute_loss itself."""
    args = fqca.Args(hidden_size=16, kappa=0, num_quantiles=5)
    agent, n = fqca.Agent((1,), 1, args), 128
    optimizer = torch.optim.Adam(agent.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 800)
    state, zero = torch.randn(16) / 4, torch.zeros(1, n)
    for _ in range(800):
        returns = torch.tensor(inverse(torch.rand(1, n).numpy())).float()
        episodes = one_step_episodes(fqca, agent, zero.long(), returns, state.expand(1, n, 16), zero[..., None], zero)
        optimizer.zero_grad()
        fqca.compute_loss(agent, episodes, args)[0].backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        fractions = (args.fraction_rate * agent.proposal(state)).softmax(-1).cumsum(-1)[:-1].numpy()
        learned = agent.quantiles(state, zero[0, 0], torch.tensor(midpoints(fractions)).float())[0].numpy()
    levels = (np.arange(100_000) + 0.5) / 100_000
    error = np.abs(inverse(levels) - learned[np.searchsorted(fractions, levels)]).mean()
    even = wasserstein(inverse, np.arange(1, 5) / 5)  # with exact quantiles, the best that an even grid can do
    best = optimize.minimize(lambda x: wasserstein(inverse, special.softmax(x).cumsum()[:-1]), np.zeros(5)).fun
    assert error < (even + best) / 2 < even


def test_uneven_level_and_baseline_equal_numpys_interpolation_even_when_quantiles_cross():
    quantiles, z = torch.randn(200, 3, 6).double(), 2 * torch.randn(200).double()
    levels, probs = torch.rand(200, 6).double().sort().values, torch.randn(200, 3).double().softmax(-1)
    level = fqca.uneven_luck_level(quantiles[:, 0], levels, z)
    baseline = fqca.uneven_luck_baseline(quantiles, levels, probs, level)
    for i, rows in enumerate(np.sort(quantiles.numpy())):
        assert level[i] == pytest.approx(np.interp(z[i], rows[0], levels[i]))
        assert baseline[i] == pytest.approx(probs[i].numpy() @ [np.interp(level[i], levels[i], row) for row in rows])


def test_tied_quantiles_give_a_level_uniform_over_the_tie_and_tied_levels_a_finite_baseline():
    levels = torch.tensor([0.05, 0.1, 0.7, 0.8, 0.8]).expand(5000, 5)
    quantiles = torch.tensor([-1.0, 0, 0, 0, 2]).expand(5000, 5)
    level = fqca.uneven_luck_level(quantiles, levels, torch.zeros(5000))
    assert stats.kstest(level, stats.uniform(0.1, 0.7).cdf).pvalue > 0.01
    baseline = fqca.uneven_luck_baseline(quantiles.unsqueeze(1), levels, torch.ones(1), levels[:, -1])
    assert ((baseline >= 0) & (baseline <= 2)).all()


def test_on_an_even_grid_the_uneven_loss_is_qcas():
    quantiles, z = torch.randn(50, 4), torch.randn(50)
    loss = fqca.uneven_quantile_loss(quantiles, torch.tensor([1, 3, 5, 7]) / 8, z, 0.5)
    torch.testing.assert_close(loss, qca.quantile_loss(quantiles, z, 0.5))


def test_the_mean_baseline_weights_each_quantile_by_its_gap(build):
    agent, tasks, args = build(fqca, baseline="mean", gamma=1, num_envs=1)
    e = fqca.rollout(agent, tasks)
    state, log_probs, value = (x[0, 0] for x in agent(e.observations, e.rewards))
    gaps = (args.fraction_rate * agent.proposal(state)).softmax(-1).detach()
    levels = torch.tensor(midpoints(gaps.cumsum(0)[:-1].numpy())).float()
    mean = log_probs.exp() @ agent.quantiles(state, value, levels) @ gaps
    torch.testing.assert_close(fqca.compute_loss(agent, e, args)[2]["advantage"][0, 0], e.rewards.sum() - mean)
