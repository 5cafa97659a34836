"""benchmark/luck.py."""

import shutil
from pathlib import Path

import luck
import numpy as np
import pandas as pd
import programs
import pytest
import torch
from conftest import copy_of, python, train
from PIL import Image

import hqca
import pg
import qca

SHOP = """
import gymnasium as gym


class Shop(gym.Env):
    "Sells for three days. A hidden boom adds 100 a day, the weather adds a little, and action 1 adds 1."

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.boom, self.day = self.np_random.random() < 0.5, 0
        return 0, {"boom": self.boom, "name": "shop"}

    def step(self, action):
        self.day += 1
        weather = self.np_random.normal()
        info = {"weather": weather, "lottery": self.np_random.random()} | ({"reward": 7} if self.day == 3 else {})
        return self.day % 3, 1000 + 100 * self.boom + weather + action, self.day == 3, False, info


gym.register("Shop-v0", Shop)
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A run of hqca.py on the shop, long enough to learn its returns."""
    home = tmp_path_factory.mktemp("shop")
    (home / "shop.py").write_text(SHOP)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(home)
        patch.setattr(hqca, "ROWS", 2)
        sizes = {"hidden_size": 32, "num_envs": 32, "total_timesteps": 2e4, "learning_rate": 2e-3, "gamma": 0.9}
        yield train(hqca, env="shop:Shop-v0", run_dir=home / "run", **sizes)


def test_the_luck_level_explains_a_hidden_boom_and_not_a_number_that_pays_nothing(shop, capsys):
    def report(key):
        luck.main(luck.Luck(shop, against=key, episodes=320))
        return [line.split() for line in capsys.readouterr().out.splitlines() if key in line]

    overall, bust, boom = report("boom")
    assert int(overall[4].rstrip("%")) > 80 and float(bust[3]) < 0.4 and float(boom[3]) > 0.6
    ((*_, share),) = (words[:5] for words in report("lottery"))
    assert int(share.rstrip("%")) < 5
    with pytest.raises(
        SystemExit, match="no number or flag 'name'; it has boom, lottery, noise, reward, score, weather"
    ):
        report("name")


def test_saved_steps_are_in_the_tasks_own_units(shop):
    luck.main(luck.Luck(shop, save=Path("steps.csv"), episodes=64))
    steps = pd.read_csv("steps.csv")
    assert steps[["episode", "step"]].to_numpy().tolist() == [[i, t] for i in range(64) for t in range(3)]
    np.testing.assert_allclose(
        steps.reward, 1000 + 100 * steps["reset_info.boom"] + steps["info.weather"] + steps.action
    )
    np.testing.assert_allclose(steps["return"][::3], steps.reward.to_numpy().reshape(64, 3) @ [1, 0.9, 0.81])
    np.testing.assert_array_equal(steps["info.reward"], [np.nan, np.nan, 7] * 64)
    np.testing.assert_allclose(steps.groupby("step").value.mean(), [2846, 1996, 1050], atol=40)
    assert steps.luck_level.between(0.05, 0.95).all()


@torch.no_grad()
def test_the_drawn_quantiles_are_in_the_tasks_own_units(shop):
    args, agent, tasks = programs.load_agent(shop, hqca)
    steps = luck.play(hqca, agent, tasks, args)
    quantiles = steps["quantiles"][steps["step"] == 0].mean(0)
    np.testing.assert_allclose(quantiles[[1, -2]], [2710, 2981], atol=80)


@pytest.mark.parametrize("scale", [None, 0.01])
def test_pgs_saved_advantage_is_the_return_minus_the_value(scale):
    folder = train(pg, env="CartPole-v1", total_timesteps=100, reward_scale=scale, reward_noise=1)
    luck.main(luck.Luck(folder, save=Path("steps.csv"), episodes=4))
    steps = pd.read_csv("steps.csv")
    np.testing.assert_allclose(steps.advantage, steps["return"] - steps.value, atol=1e-3)
    np.testing.assert_allclose(steps.reward - steps["info.noise"], 1, atol=1e-5)
    with pytest.raises(SystemExit, match="not the run's metrics"):
        luck.main(luck.Luck(folder, save=folder / "metrics.csv"))
    with pytest.raises(SystemExit, match=r"pg\.py has none"):
        luck.main(luck.Luck(folder, against="noise", episodes=2))


def test_long_episodes_are_played_only_up_to_a_number_of_steps(monkeypatch, capsys):
    monkeypatch.setattr(luck, "STEPS", 500)
    luck.main(luck.Luck(train(pg, total_timesteps=1)))
    assert ", 10 episodes)" in capsys.readouterr().out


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
    steps = luck.play(hqca, agent, tasks, args)
    first = {name: column[steps["step"] == 0] for name, column in steps.items()}
    np.testing.assert_allclose(first["return"] - first["noise"], first["score"], atol=1e-5)
    torch.manual_seed(1)
    episodes = hqca.rollout(agent, tasks)
    states, log_probs, values = (x[0] for x in agent(episodes.observations, episodes.rewards))
    baseline = hqca.luck_baseline(agent.quantiles(states, values), log_probs.exp(), torch.tensor(first["luck_level"]))
    np.testing.assert_allclose(first["advantage"], first["return"] - baseline.numpy(), atol=1e-4)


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


def test_a_copy_anywhere_is_measured_by_its_own_estimator_and_its_own_fields(capsys):
    edits = [
        ("luck_baseline(quantiles, probs, level)", "0 * luck_baseline(quantiles, probs, level=level) + values"),
        ("    observations: Tensor  #", "    obs: Tensor  #"),
    ]
    path = copy_of("qca", "elsewhere/mine.py", *edits)
    folder = train(programs.script(path), num_envs=200, total_timesteps=1)
    with pytest.raises(SystemExit, match=r"--script \S*source/0/mine\.py"):
        luck.main(luck.Luck(folder))
    luck.main(luck.Luck(folder, script=path, episodes=200))
    out = capsys.readouterr().out
    assert "keeps 1.00 ± 0.00 of the noise and 1.00 ± 0.00 of the signal" in out and "note" not in out
    luck.main(luck.Luck(folder, script=copy_of("qca", "edited/mine.py"), episodes=200))
    assert "differs from the run's" in capsys.readouterr().out


def test_a_script_is_played_with_the_envs_beside_it():
    folder = train(qca, total_timesteps=1)
    copy_of("envs", folder / "source/0/envs.py", ("(15, 30, 15)", "(1, 2, 1)"))
    assert (
        python(f"benchmark/luck.py {folder} --script {folder}/source/0/qca.py --episodes 2 --save a.csv").returncode
        == 0
    )
    assert pd.read_csv("a.csv").step.tolist() == [0, 1, 2, 3] * 2
