"""The worked example in docs/method.md, against SciPy's distributions."""

import re

import numpy as np
import pytest
import torch
from conftest import ROOT
from scipy import stats

import qca

PAGE = (ROOT / "docs/method.md").read_text(encoding="utf-8").replace("−", "-")
LEFT, RIGHT = stats.uniform(-10, 20), stats.uniform(-8, 20)


def test_the_table_holds_the_true_quantiles():
    levels, left, right, averaged = (
        np.array(row.split("|"), float) for row in re.findall(r"^\|[^|]+\| ([-\d. |]+) \|$", PAGE, re.M)
    )
    assert levels == pytest.approx(qca.quantile_levels(torch.zeros(5)).tolist())
    assert left == pytest.approx(LEFT.ppf(levels)) and right == pytest.approx(RIGHT.ppf(levels))
    assert averaged == pytest.approx(0.75 * left + 0.25 * right)


def test_the_code_gives_the_numbers_that_it_states_and_they_are_the_true_ones():
    code = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
    names = {}
    exec(code, names)
    stated = {name: float(value) for name, value in re.findall(r"^(\w+) = .*# ([-\d.]+)$", code, re.M)}
    level = RIGHT.cdf(-3)
    true = {
        "level": level,
        "baseline": 0.75 * LEFT.ppf(level) + 0.25 * RIGHT.ppf(level),
        "advantage": RIGHT.mean() - (0.75 * LEFT.mean() + 0.25 * RIGHT.mean()),
    }
    assert stated == pytest.approx(true)
    assert {name: names[name].item() for name in stated} == pytest.approx(true)


@pytest.mark.parametrize("m", [5, 10])
def test_the_share_of_gaussian_noise_that_stays_in_the_advantage(m):
    quantiles = torch.tensor(stats.norm.ppf((np.arange(m) + 0.5) / m))
    returns = torch.tensor(stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000))
    advantage = returns - qca.luck_baseline(quantiles[None], torch.ones(1), qca.luck_level(quantiles, returns))
    stated = re.search(rf"([\d.]+)%[^%]* at m = {m}\b", PAGE)[1]
    assert 100 * advantage.var().item() == pytest.approx(float(stated), abs=0.05)
