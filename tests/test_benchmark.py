"""The instruments in benchmark/."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import estimators
import luck
import numpy as np
import plot
import pytest
import speed
import sweep
import torch
from conftest import ROOT, metrics
from PIL import Image

import hqca
import pg
import qca

SMALL = ["--hidden-size", "8", "--num-envs", "2", "--device", "cpu"]
TRAINED = ROOT / "tests/format-2/rktd__hqca__dbc84674__1"


def run_sweep(*flags):
    command = [sys.executable, ROOT / "benchmark/sweep.py", "--envs", "rktd", "--seeds", "1", "--out", "out", *SMALL]
    return subprocess.run([*command, *flags], capture_output=True, text=True)


def test_a_sweep_reports_a_failure_finishes_the_rest_then_skips_and_resumes():
    done = run_sweep("--scripts", "pg --gamma 2", "pg", "--total-timesteps", "240")
    assert done.returncode == 1 and "--gamma must be" in done.stderr and "1 of 2 runs failed" in done.stderr
    (folder,) = (path for path in Path("out").iterdir() if path.is_dir())
    written = (folder / "checkpoint.pt").stat().st_mtime_ns
    assert "1 finished already" in run_sweep("--scripts", "pg", "--total-timesteps", "240").stdout
    assert (folder / "checkpoint.pt").stat().st_mtime_ns == written
    assert run_sweep("--scripts", "pg", "--total-timesteps", "480").returncode == 0
    assert metrics(folder) == metrics(pg.train(pg.Args(hidden_size=8, num_envs=2, total_timesteps=480, device="cpu")))


def test_a_sweep_gives_other_settings_other_folders_and_keeps_names_inside_its_own():
    runs = sweep.plan(sweep.Sweep(("qca", "qca --kappa 0", "qca --kappa 1"), ("rktd", "../a.b:C/d-v0"), (1, 2)), [])
    assert len({run.log for run in runs}) == len(runs) == 8  # κ = 1 is the default, and so the same run
    assert {run.folder.parent for run in runs} == {Path("runs/sweep").resolve()}
    assert runs[0].total == 1.5e8


def test_a_sweep_knows_the_combinatorial_defaults_and_can_find_the_folders_from_before_them():
    grid = sweep.Sweep(("hqca",), ("combinatorial",), (3,))
    upgrade = "--gamma 0.9999 --discount-gradient --explore-coef 0 --explore-steps 1e7"  # the changelog's, for 0.5.0
    names = [sweep.plan(grid, flags.split())[0].folder.name for flags in (upgrade, "")]
    assert names == ["combinatorial__hqca__537bafc5__3", "combinatorial__hqca__522a09d2__3"]  # as 0.4.1 named them


def test_a_sweep_of_format_2_is_found_again_and_its_seeds_join_new_ones(capsys):
    shutil.copytree(ROOT / "tests/format-2", "out")
    upgrade = "--optimizer", "adam", "--learning-rate", "1e-3", "--layer-norm"  # the changelog's step for 0.4.0
    scripts = "hqca --action-scale 0.2", "cca --hindsight surprise"
    done = run_sweep("--scripts", *scripts, "--seeds", "1", "2", "--total-timesteps", "240", *upgrade)
    assert "4 runs, 2 finished already" in done.stdout
    plot.main(plot.Plot((Path("out"),)))
    table = capsys.readouterr().out
    assert "| HQCA | 2 |" in table and "| CCA with surprises | 2 |" in table


def test_a_requeued_slurm_job_resumes_its_run(monkeypatch):
    (run,) = sweep.plan(sweep.Sweep(("pg",), ("rktd",), (1,), out=Path()), [*SMALL, "--total-timesteps", "120"])
    for name in ("argv", "stdout", "stderr"):
        monkeypatch.setattr(sys, name, getattr(sys, name))  # the job takes these over
    run()
    run.argv += ["--total-timesteps", "240"]
    pickle.loads(pickle.dumps(run.checkpoint().function))()
    assert [row["global_step"] for row in metrics(run.folder)] == [120, 240]


def test_a_slurm_job_logs_a_refusal_but_lets_submitit_leave_for_a_requeue(monkeypatch):
    (run,) = sweep.plan(sweep.Sweep(("pg",), ("rktd",), (1,), out=Path()), ["--gamma", "2"])
    for name in ("argv", "stdout", "stderr"):
        monkeypatch.setattr(sys, name, getattr(sys, name))
    run()
    assert "--gamma must be" in run.log.read_text()
    monkeypatch.setattr(sweep.runpy, "run_path", lambda *args, **kwargs: sys.exit(-1))
    with pytest.raises(SystemExit):
        run()


def fake_run(name, scores, total=1000, **settings):
    folder = Path("runs") / name
    folder.mkdir(parents=True)
    args = vars(qca.Args(total_timesteps=total, **settings))
    (folder / "args.json").write_text(json.dumps({"script": "qca", "args": args}))
    rows = "".join(f"{100 * i},{score}\r\n" for i, score in enumerate(scores, 1))
    (folder / "metrics.csv").write_text("global_step,score\r\n" + rows + "9999,0.")  # half a row, as after a kill


def test_the_table_separates_settings_names_unfinished_runs_and_survives_saving(capsys):
    fake_run("a", [0] * 4 + [1] * 6, seed=1)
    fake_run("b", [0] * 6 + [0.9] * 4, seed=2, device="cuda")
    fake_run("c", [0.2] * 10, seed=3)
    fake_run("c again", [0.2] * 10, seed=3)
    fake_run("other", [0.5] * 10, seed=1, kappa=0)
    fake_run("exploring", [0.7] * 10, seed=1, explore_coef=0.3)
    fake_run("oracle", [1] * 10, noise_scale=0)
    fake_run("short", [1] * 5, seed=4)
    plot.main(plot.Plot((Path("runs"),), save=Path("saved.jsonl")))
    table, notes = capsys.readouterr()
    assert "| QCA explore_coef=0.0 kappa=1.0 | 3 | 1e+03 | 0.9 [0.2, 1] | 7e+02 [5e+02, never] |" in table
    assert "| QCA explore_coef=0.0 kappa=0 | 1 | 1e+03 | 0.5 [0.5, 0.5] | never |" in table
    assert "| QCA explore_coef=0.3 kappa=1.0 | 1 | 1e+03 | 0.7 [0.7, 0.7] | never |" in table
    assert "| Random Key-to-Door | QCA without noise | 1 |" in table
    assert "short (500 of 1,000 steps)" in notes and "c again" in notes
    plot.main(plot.Plot((Path("saved.jsonl"),)))
    assert capsys.readouterr().out == table and Image.open("curves.png").width > 0


def test_runs_of_any_length_are_compared_over_their_first_steps(capsys):
    fake_run("long", [0.1] * 3 + [0.4] + [1] * 6, seed=1)
    fake_run("still going", [0.1] * 3 + [0.6, 1], seed=2, total=2000)
    fake_run("too short", [1] * 3, seed=3)
    fake_run("oracle", [1] * 2, total=200, noise_scale=0)
    plot.main(plot.Plot((Path("runs"),), steps=400, save=Path("saved.jsonl")))
    table, notes = capsys.readouterr()
    assert "| QCA | 2 | 4e+02 | 0.5 [0.4, 0.6] | never |" in table and "too short (300 of 400 steps)" in notes
    assert "| QCA without noise | 1 | 2e+02 |" in table
    plot.main(plot.Plot((Path("saved.jsonl"),), steps=300))
    assert "| QCA | 2 | 3e+02 | 0.1 [0.1, 0.1] |" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--steps must be"):
        plot.main(plot.Plot((Path("runs"),), steps=0))


def test_an_extended_run_is_averaged_over_equal_stretches_of_steps_not_of_rows():
    def compact(steps):  # each row has the mean, over its own steps, of a score that equals the step
        curves = {"global_step": steps, "score": (steps + np.r_[0, steps[:-1]]) / 2}
        return plot.compact({"name": "run", "curves": curves})["curves"]

    straight, extended = np.arange(4, 1001, 4), np.r_[1:249, 252:1001:4]
    expected = {"global_step": list(range(20, 1001, 20)), "score": list(range(10, 1000, 20))}
    assert compact(straight) == expected and compact(extended) == expected


def test_our_variant_has_a_name_of_its_own_even_when_the_papers_is_not_drawn_beside_it():
    def labels(*kinds):
        runs = [{"script": "hqca", "format": form, "args": vars(hqca.Args(hindsight=kind))} for form, kind in kinds]
        (panel,) = plot.group(runs).values()
        return list(panel)

    assert labels((2, "surprise")) == ["HQCA with surprises"]
    every = (1, "full"), (2, "surprise"), (1, "surprise")
    assert labels(*every) == ["HQCA", "HQCA with surprises", "HQCA with surprises (format 1)"]


@pytest.mark.parametrize("seeds", [5, 10, 20])
def test_the_interval_holds_the_true_median_nine_times_in_ten(seeds):
    samples = np.random.default_rng(0).normal(size=(1000, seeds))
    intervals = [json.loads(plot.median_interval(list(row), ".6f").split(" ", 1)[1]) for row in samples]
    assert 0.9 <= np.mean([low < 0 < high for low, high in intervals]) < 0.99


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

    assert table(gamma=1) == table(gamma=1, discount_gradient=False)
    assert table(gamma=0.9) != table(gamma=0.9, discount_gradient=False)


def test_flops_are_three_times_the_forward_pass_counted_by_hand():
    forward = 9 * 27 * 16 + 144 * 32 + 32 * 128 + 257 * 512 + 128 * 256 + 256 * 256 + 256 * 5
    assert speed.flops_per_step("pg", 128) == pytest.approx(3 * 2 * forward, rel=0.02)


def test_luck_scores_films_and_draws_a_run(script, capsys):
    folder = script.train(script.Args(hidden_size=8, num_envs=2, total_timesteps=100, device="cpu"))
    luck.main(luck.Luck(folder, episodes=50))
    assert "(95% interval, 50 episodes)" in capsys.readouterr().out
    assert Image.open(folder / "episode.gif").n_frames > 10
    assert (folder / "luck.png").exists() == (script.__name__ not in ("pg", "cca"))


def test_luck_shows_the_level_that_the_loss_used_and_the_tasks_true_noise(build):
    agent, tasks, args = build(hqca, gamma=1, num_envs=32)
    e, noise = luck.play(hqca, agent, tasks)
    torch.testing.assert_close((e.rewards - noise).sum(0), tasks.score)
    level = luck.critic_view(hqca, agent, e, args)[2]
    baseline = hqca.luck_baseline(agent.quantiles(e.states, e.values), e.log_probs.exp(), level)
    torch.testing.assert_close(hqca.compute_loss(agent, e, args)[1], hqca.discounted_returns(e.rewards, 1) - baseline)


@torch.no_grad()
def test_luck_finds_the_shares_of_noise_and_signal_in_an_advantage(build):
    agent, tasks, args = build(pg, gamma=0.9, num_envs=200)
    e, noise = luck.play(pg, agent, tasks)
    plain, unlucky = pg.compute_loss(agent, e, args)[1], pg.discounted_returns(noise, 0.9)
    assert luck.shares_kept(plain, e, noise, 0.9)[0] == pytest.approx([1, 1], abs=1e-3)
    mixed = 0.1 * unlucky + 0.5 * (plain - unlucky) + 3
    fits = [luck.shares_kept(mixed + 0.01 * torch.randn_like(mixed), e, noise, 0.9) for _ in range(300)]
    slopes, errors = np.array(fits).swapaxes(0, 1)
    assert slopes.mean(0) == pytest.approx([0.1, 0.5], abs=0.01)
    assert errors.mean(0) == pytest.approx(slopes.std(0), rel=0.25)


@pytest.mark.parametrize(("env", "says"), [("CartPole-v1", "animation: "), ("my_tasks:Toy-v0", "does not render")])
def test_luck_works_on_a_gymnasium_task(env, says, capsys):
    folder = qca.train(qca.Args(env=env, hidden_size=8, total_timesteps=10, device="cpu"))
    luck.main(luck.Luck(folder, episodes=20))
    assert says in capsys.readouterr().out and (folder / "luck.png").exists()


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (lambda: luck.main(luck.Luck(TRAINED, out=Path("file"))), "cannot write file.episode.gif"),
        (lambda: speed.main(speed.Speed(peers=False, out=Path("file/table.md"))), "cannot write file.table.md"),
        (lambda: speed.main(speed.Speed(peers=False, out=Path("runs"))), "runs: it is a folder"),
        (lambda: sweep.main(sweep.Sweep(out=Path("file")), []), "cannot write .*file"),
        (lambda: plot.main(plot.Plot((Path("runs"),), Path("file/a.png"))), "cannot write file.a.png"),
        (lambda: plot.main(plot.Plot((Path("runs"),), save=Path("runs"))), "runs: it is a folder"),
        (lambda: plot.main(plot.Plot((Path("runs"),), Path("curves.jsonl"))), "--out must end in one of .*png"),
    ],
)
def test_an_unusable_output_path_is_refused_before_any_work(start, cause, monkeypatch):
    for module, work in ((luck, "play"), (speed, "matmul_rate"), (sweep, "run_locally"), (plot, "draw")):
        monkeypatch.setattr(module, work, lambda *_: pytest.fail("the work began"))
    fake_run("a", [0] * 10)
    Path("file").write_text("kept")
    with pytest.raises(SystemExit, match=cause):
        start()
    assert Path("file").read_text() == "kept"
