"""benchmark/studies/estimators.py, and speed.py's count of the work."""

import estimators
import numpy as np
import programs
import pytest
import speed
import torch
from conftest import copy_of

import pg


def test_vqca_doubles_the_variance_in_example_b2():
    advantages = estimators.exact_advantages(estimators.example_b2)
    assert advantages["PG"].var() == pytest.approx(1, rel=0.01)
    assert advantages["VQCA"].var() == pytest.approx(2, rel=0.02)
    assert advantages["QCA m=100"].var() <= advantages["PG"].var()


def test_bandit_errors_equal_a_closed_form():
    """Two arms with means 0 and 1 and noise ±3: g = ±(Z − ½)(½, −½), so |∇|² = 1/8 and the variance is 9/2."""
    advantages, means = np.array([[-3.5, 2.5], [-2.5, 3.5]]), np.array([0, 1])
    assert estimators.bandit_errors(advantages, means) == pytest.approx([1, 0, 36])
    assert estimators.bandit_errors(advantages / 2, means) == pytest.approx([0.5, 0.25, 9])


def test_sampled_errors_do_not_take_noise_for_bias():
    truth = torch.ones(100).double() / 10
    references = truth + 0.5 * torch.randn(2000, 100)
    errors, _ = estimators.sampled_errors(0.5 * truth + torch.randn(2000, 100), references, batch_size=3)
    assert errors[:2] == pytest.approx([0.5, 0.25], abs=0.04) and errors[2] == pytest.approx(300, rel=0.05)


def test_at_a_checkpoint_without_noise_pg_is_the_reference(capsys):
    settings = {"env": "my_tasks:Recall-v0", "hidden_size": 8, "total_timesteps": 10, "device": "cpu"}
    settings |= {"layer_norm": True}  # or an untrained network's gradient is too faint for ten batches
    estimators.main(estimators.Estimators(pg.train(pg.Args(**settings)), fit=2, batches=10))
    rows = {line.split(" | ")[0]: line.split(" | ")[1:] for line in capsys.readouterr().out.splitlines()}
    assert rows["| PG"] == rows["| noise-free PG"] != rows["| QCA m=5"]


def test_at_a_checkpoint_steps_are_weighted_as_the_run_weighted_them(capsys):
    def table(**settings):
        settings |= {"env": "my_tasks:Recall-v0", "hidden_size": 8, "total_timesteps": 10, "learning_rate": 0}
        folder = pg.train(pg.Args(device="cpu", layer_norm=True, **settings))
        capsys.readouterr()
        estimators.main(estimators.Estimators(folder, fit=1, batches=20))
        return capsys.readouterr().out

    assert table(gamma=1) == table(gamma=1, discount_gradient=True)
    assert table(gamma=0.9) != table(gamma=0.9, discount_gradient=True)


def test_flops_are_three_times_the_forward_pass_counted_by_hand():
    forward = 9 * 27 * 16 + 144 * 32 + 32 * 128 + 257 * 512 + 128 * 256 + 256 * 256 + 256 * 5
    assert speed.flops_per_step()["pg"] == pytest.approx(3 * 2 * forward, rel=0.02)


DOUBLED = '{"advantage": advantage}', '{"advantage": 2 * advantage}'
OTHER_FIELDS = [  # one field is renamed, and one is added in the middle
    ("    observations: Tensor  #", "    obs: Tensor  #"),
    ("    rewards: Tensor  #", "    twice: Tensor\n    rewards: Tensor  #"),
    ("(obs, action, reward, ~over)", "(obs, action, 2 * reward, reward, ~over)"),
    (
        "observations, actions, rewards, mask = episodes",
        "observations, actions, twice, _, mask = episodes\n    rewards = twice / 2",
    ),
]


@pytest.mark.parametrize("scale", [None, 3])
def test_the_reference_gradient_is_free_of_a_users_noise_in_any_units(scale, capsys):
    settings = {"env": "my_tasks:Recall-v0", "hidden_size": 8, "total_timesteps": 10, "device": "cpu"}
    folder = pg.train(pg.Args(reward_noise=5, reward_scale=scale, layer_norm=True, learning_rate=0, **settings))
    estimators.main(estimators.Estimators(folder, fit=1, batches=100))
    rows = {line.split(" | ")[0]: line.split(" | ") for line in capsys.readouterr().out.splitlines()}
    assert float(rows["| PG"][4]) > 10 * float(rows["| noise-free PG"][4])


def test_at_a_checkpoint_a_copy_anywhere_is_measured_by_its_own_estimator(capsys):
    path = copy_of("pg", "elsewhere/mine.py", DOUBLED, *OTHER_FIELDS)
    mine = programs.script(path)
    folder = mine.train(mine.Args(env="my_tasks:Corridor", hidden_size=8, total_timesteps=10, device="cpu"))
    estimators.main(estimators.Estimators(folder, path, fit=1, batches=20))
    alignments = {line.split(" | ")[0]: line.split(" | ")[2:3] for line in capsys.readouterr().out.splitlines()}
    assert alignments["| mine.py"] == alignments["| mine.py, as trained"] == ["2"] and alignments["| PG"] == ["1"]


def test_on_bandits_a_copy_is_measured_beside_ours():
    options = estimators.Estimators(script=copy_of("pg", "elsewhere/mine.py", DOUBLED, *OTHER_FIELDS), fit=1)
    advantages = estimators.learned_advantages(estimators.example_b2, options, n=10)
    np.testing.assert_allclose(advantages["mine.py"], 2 * advantages["PG"])
    returns = estimators.example_b2(estimators.grid(10))
    np.testing.assert_allclose(advantages["PG"], returns - returns.mean(), atol=1e-6)
