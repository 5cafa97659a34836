"""benchmark/luck.py."""

import shutil
from pathlib import Path

import luck
import numpy as np
import programs
import pytest
import torch
from conftest import ROOT, copy_of, train
from PIL import Image

import hqca
import pg
import qca


def test_luck_scores_films_and_draws_a_run(script, capsys):
    folder = train(script, num_envs=25, total_timesteps=100)
    luck.main(luck.Luck(folder, episodes=50))
    out = capsys.readouterr().out
    assert "(95% interval, 50 episodes)" in out and "verdict" in out.splitlines()[-1]
    assert Image.open(folder / "episode.gif").n_frames > 10
    assert (folder / "luck.png").exists() == hasattr(script.Args, "num_quantiles")


@torch.no_grad()
def test_luck_reads_the_level_that_the_loss_used_and_the_tasks_true_noise(build):
    agent, tasks, args = build(hqca, gamma=1, num_envs=32)
    torch.manual_seed(1)
    seen = luck.sample(hqca, agent, tasks, args)
    np.testing.assert_allclose(seen["return"] - seen["noise"], seen["score"], atol=1e-5)
    torch.manual_seed(1)
    e = hqca.rollout(agent, tasks)
    level = torch.tensor(seen["level"]).float()
    baseline = hqca.luck_baseline(agent.quantiles(e.states[0], e.values[0]), e.log_probs[0].exp(), level)
    np.testing.assert_allclose(seen["advantage"], seen["return"] - baseline.numpy(), atol=1e-5)


def mixture(noise_kept, signal_kept, blur=0.01, seed=0):
    rng = np.random.default_rng(seed)
    noise, score, value = 5 * rng.normal(size=200), rng.integers(2, size=200), rng.random(200)
    advantage = noise_kept * noise + signal_kept * (score - value) + 3 + blur * rng.normal(size=200)
    return {"noise": noise, "score": score, "value": value, "return": noise + score, "advantage": advantage}


def test_luck_finds_the_shares_of_noise_and_signal_in_an_advantage():
    slopes, errors = np.array([luck.shares_kept(mixture(0.1, 0.5, seed=seed)) for seed in range(300)]).swapaxes(0, 1)
    assert slopes.mean(0) == pytest.approx([0.1, 0.5, 0.4], abs=0.01)
    assert errors.mean(0) == pytest.approx(slopes.std(0), rel=0.25)


@pytest.mark.parametrize(
    ("seen", "finding"),
    [
        (mixture(0.1, 0.9), "keeps more of the signal than of the noise"),
        (mixture(1, 1), "keeps about as much of each"),
        (mixture(0.17, 0.08), "less of the signal than of the noise; it takes most of the signal away"),
        (mixture(0.5, 0.4, blur=1), "play more --episodes"),
        (mixture(1, 1) | {"noise": np.zeros(200)}, "reports no reward noise"),
    ],
)
def test_the_verdict(seen, finding):
    assert luck.verdict(seen).endswith(finding)


@pytest.mark.parametrize(
    ("env", "says"),
    [
        ("CartPole-v1", "\nanimation: "),
        ("my_tasks:Toy-v0", "does not render"),
        ("my_tasks:Corridor", "does not render"),
    ],
)
def test_luck_works_on_a_users_task(env, says, capsys):
    folder = train(qca, env=env, total_timesteps=10)
    luck.main(luck.Luck(folder, episodes=20))
    out = capsys.readouterr().out
    assert says in out and "warning" not in out and (folder / "luck.png").exists()


def test_a_checkpoint_alone_is_enough_and_a_foreign_one_is_named(capsys):
    shutil.copy(train(pg, total_timesteps=1) / "checkpoint.pt", ".")
    luck.main(luck.Luck(Path(), episodes=2))
    assert "2 episodes)" in capsys.readouterr().out
    torch.save({"model": 1}, "checkpoint.pt")
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is missing, damaged or not ours"):
        luck.main(luck.Luck(Path()))


def test_a_wrapper_whose_state_is_lost_is_named(capsys):
    luck.main(luck.Luck(train(pg, env="my_tasks:Wrapped-v0", total_timesteps=10), episodes=4))
    assert "warning: no checkpoint holds the statistics of NormalizeObservation" in capsys.readouterr().out


def test_a_score_far_below_the_trained_one_is_flagged(capsys):
    Path("metrics.csv").write_text("global_step,score\n" + "1,1\n" * 25)
    luck.report_score(np.arange(100) % 2, None, Path())
    assert "warning: training ended at 1.000" in capsys.readouterr().out


def test_a_copy_anywhere_is_measured_by_its_own_estimator_and_with_its_own_envs(capsys):
    edit = "luck_baseline(quantiles, probs, level)", "0 * luck_baseline(quantiles, probs, level=level) + values"
    path = copy_of("qca", "elsewhere/mine.py", edit)
    shutil.copy(ROOT / "envs.py", "elsewhere")
    mine = programs.script(path)
    assert Path(mine.envs.__file__).parent == path.parent
    folder = train(mine, num_envs=200, total_timesteps=1)
    with pytest.raises(SystemExit, match=r"--script \S*source/0/mine\.py"):
        luck.main(luck.Luck(folder))
    for script in (path, folder / "source/0/mine.py"):
        luck.main(luck.Luck(folder, script, episodes=200))
        out = capsys.readouterr().out
        assert "keeps 1.00 ± 0.00 of the noise and 1.00 ± 0.00 of the signal" in out and "note" not in out
    luck.main(luck.Luck(folder, copy_of("qca", "edited/mine.py"), episodes=200))
    assert "differs from the run's" in capsys.readouterr().out
