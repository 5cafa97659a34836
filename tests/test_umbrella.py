"""bsuite's umbrella_length is played by bsuite's rules."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
import umbrella
from conftest import CPU, ROOT, copy_of

SMALL = ["--hidden-size", "8", "--num-envs", "100", "--device", "cpu"]


@pytest.mark.parametrize("coins", [True, False])
@pytest.mark.parametrize("right", [True, False])
def test_only_the_first_action_counts_and_the_oracle_loses_only_the_coins(coins, right):
    task = umbrella.Umbrella(50, CPU, chain_length=4, n_distractor=20, coins=coins)
    task.begin()
    choice = (task.observe()[:, 0] == right).long()
    rewards, overs = zip(
        *(task.advance(action) for action in (choice, 1 - choice, 1 - choice, 1 - choice)), strict=True
    )
    assert torch.stack(overs).sum(1).tolist() == [0, 0, 0, 50]
    assert rewards[-1].unique().tolist() == [1 if right else -1]
    assert torch.stack(rewards[:-1]).unique().tolist() == ([-1, 1] if coins else [0])


def test_regret_is_over_exactly_ten_thousand_episodes_with_the_first_random_batch():
    wrong = copy_of(
        "pg",
        "wrong.py",
        ("        next_obs, reward,", "        action = (obs[:, 0] < 0).long()\n        next_obs, reward,"),
    )
    regret = umbrella.total_regret(str(wrong), SMALL, {"chain_length": 1, "n_distractor": 0})
    assert regret == pytest.approx(2 * 9_900 + 100, abs=40)


@pytest.mark.parametrize(("distractors", "bits"), [(True, 20), (False, 0)])
def test_every_length_is_played_with_bsuites_distractors_or_none(distractors, bits, monkeypatch):
    played = []
    monkeypatch.setattr(umbrella, "ProcessPoolExecutor", lambda jobs, _: ThreadPoolExecutor(jobs))
    monkeypatch.setattr(umbrella, "total_regret", lambda _, __, setting: played.append(setting) or 0)
    umbrella.main(umbrella.Options(("pg",), distractors=distractors), [])
    lengths = *range(1, 11), 12, 14, 17, 20, 25, *range(30, 101, 10)
    assert played == [{"chain_length": length, "n_distractor": bits} for length in lengths]


def test_a_learner_passes_a_short_chain_and_the_table_and_file_say_so(monkeypatch, capsys):
    monkeypatch.setattr(umbrella, "SETTINGS", umbrella.SETTINGS[:1])
    frozen = str(copy_of("pg", "frozen.py", ("    optimizer.step()\n", "")))
    umbrella.main(umbrella.Options(("oracle", frozen), Path("out.csv"), jobs=2), [*SMALL, "--learning-rate", "0.02"])
    assert capsys.readouterr().out.splitlines()[2:] == ["| oracle | 1.00 |", f"| {frozen} | 0.00 |"]
    assert pd.read_csv("out.csv", index_col="chain_length").loc[1, frozen] == pytest.approx(10_000, abs=400)


@pytest.mark.parametrize(("flags", "cause"), [(["--num-envs", "64"], "must divide"), (["--gamma", "2"], "gamma")])
def test_bad_flags_are_refused_before_any_file_is_replaced(flags, cause, capsys):
    Path("out.csv").write_text("earlier")
    with pytest.raises(SystemExit) as stop:
        umbrella.main(umbrella.Options(("pg",), Path("out.csv")), flags)
    assert cause in f"{stop.value}{capsys.readouterr()}" and Path("out.csv").read_text() == "earlier"


def test_the_saved_regrets_are_whole_and_score_as_the_share_of_lengths_under_half_a_regret():
    regrets = pd.read_csv(ROOT / "benchmark/results/umbrella.csv", index_col="chain_length")
    assert len(regrets) == 23 and regrets.notna().all(axis=None)
    assert umbrella.score(regrets["pg"]) == pytest.approx((regrets["pg"] < 5_000).mean())
