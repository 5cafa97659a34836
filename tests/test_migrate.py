"""Runs of every released format open whole after benchmark/migrate.py. The releases themselves wrote the fixtures."""

import json
import shutil
from pathlib import Path

import luck
import migrate
import numpy as np
import plot
import programs
import pytest
import sweep
import torch
import torch.nn.functional as F
from conftest import ROOT, checkpoint, contents, metrics, resume, train
from my_tasks import SPACES

import envs
import hqca
import pg

RUNS = {
    "format-1/hqca-full": "hqca",
    "format-1/hqca-surprise": "pg_reward_model",
    "format-1/cca-full": "cca",
    "format-2/rktd__hqca__dbc84674__1": "hqca",
    "format-2/rktd__cca__668353a1__1": "pg_reward_model",
    "format-3/hqca": "hqca",
    "format-3/hqca-surprise": "pg_reward_model",
    "format-3/pg-picture": "pg",
    "format-3/pg-stopped": "pg",
    "format-4/hqca": "hqca",
    "format-4/pg-picture": "pg",
    "format-4/qca-vector": "qca",
    "format-4/reward-model": "pg_reward_model",
}


def old_run(name):
    return Path(shutil.copytree(ROOT / "tests" / name, "old"))


def by_name(saved):
    """Each weight with its optimiser state, flattened. The encoder's go by their order, as names have moved."""
    return {
        f"encoder.{i}" if name.startswith("encoder") else name: [
            x.flatten() for x in (weight, *saved["optimizer"].get(i, {}).values())
        ]
        for i, (name, weight) in enumerate(saved["agent"].items())
    }


@pytest.mark.parametrize(("name", "now"), RUNS.items())
def test_an_earlier_run_keeps_its_rows_weights_optimiser_and_original_and_goes_on(name, now):
    folder, script = old_run(name), programs.script(now)
    rows, before, original = metrics(folder), checkpoint(folder), (folder / "checkpoint.pt").read_bytes()
    migrate.main((folder,))
    assert (folder / f"checkpoint.{name[:8].replace('-', '')}.pt").read_bytes() == original
    old, new = by_name(before), by_name(checkpoint(folder))
    assert {key.split(".")[0] for key in new.keys() - old.keys()} <= {"phases", "reward_model"}
    assert old.keys() == new.keys() or now == "pg_reward_model"
    kept = {key for key in old.keys() & new.keys() if not key.startswith("reward_model")}  # which has its own test
    torch.testing.assert_close({key: new[key] for key in kept}, {key: old[key] for key in kept}, rtol=0, atol=0)
    upgraded = metrics(folder)
    assert all(was.items() <= row.items() for was, row in zip(rows, upgraded, strict=False))
    assert upgraded[-1]["global_step"] == before["step"]

    migrated = contents(folder)
    migrate.main((folder,))
    assert contents(folder) == migrated
    longer = metrics(resume(script, folder, total_timesteps=before["args"]["total_timesteps"] + 120))
    assert longer[: len(upgraded)] == upgraded and longer[-1]["global_step"] > before["step"]
    luck.main(luck.Luck(folder, episodes=4))


@pytest.mark.parametrize("name", ["format-4/hqca", "format-4/pg-picture", "format-4/qca-vector"])
def test_a_migrated_run_goes_on_as_it_did_in_its_own_release(name):
    folder = old_run(name)
    migrate.main((folder,))
    Path("was").mkdir()
    shutil.copy(folder / "continued.csv", "was/metrics.csv")
    expected = metrics("was")
    resume(programs.script(RUNS[name]), folder, total_timesteps=expected[-1]["global_step"])
    assert len(expected) > len(metrics(ROOT / "tests" / name)) + 1
    for was, row in zip(expected, metrics(folder), strict=True):
        assert row == pytest.approx(was, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", [name for name, now in RUNS.items() if now == "pg_reward_model"])
def test_a_migrated_reward_model_predicts_what_it_did(name):
    folder, script = old_run(name), programs.script("pg_reward_model")
    weights = [weight for key, weight in checkpoint(folder)["agent"].items() if key.startswith("reward_model")]
    migrate.main((folder,))
    args, agent, tasks = programs.load_agent(folder, script)
    e = script.rollout(agent, tasks)
    steps = torch.cat([e.states, e.observations[:-1].flatten(2), e.observations[1:].flatten(2)], -1)
    was = F.linear(F.linear(steps, *weights[:2]).relu(), *weights[2:]).gather(-1, e.actions.unsqueeze(-1)).squeeze(-1)
    assert was.square().mean() > 1e-6
    assert script.compute_loss(agent, e._replace(rewards=was), args)[1]["reward_loss"] < 1e-12


def test_batches_since_the_last_row_become_a_row():
    folder = old_run("format-3/pg-stopped")
    (folder / "args.json").write_text('{"cut')  # the checkpoint has all that is needed
    sums = checkpoint(folder)["sums"]
    migrate.main((folder,))
    assert metrics(folder)[-1]["score"] == pytest.approx(sums["score"] / sums["batches"])


def test_a_seed_gives_the_numbers_that_it_gave_in_format_3():
    for was, row in zip(metrics(ROOT / "tests/format-3/hqca"), metrics(train(hqca, total_timesteps=240)), strict=True):
        assert {name: row[name] for name in was} == pytest.approx(was, rel=1e-3)


@pytest.mark.parametrize("obs", ["vector", "dict", "image", "first", "tiny", "grey", "large", "planes", "unbounded"])
def test_a_migrated_run_sees_the_inputs_that_it_was_trained_on(obs):
    space, saved = SPACES[obs], migrate.fixed_inputs(SPACES[obs])
    tasks = envs.make("my_tasks:Toy-v0", 2, "cpu", reward_scale=0.5, env_kwargs=[f"obs={obs}"], saved=saved)
    for _ in range(2):  # the statistics must not move
        seen = tasks.reset()[0]
        raw = torch.tensor(tasks.task.views).float()
        if obs in ("vector", "dict", "unbounded"):
            expected = (raw.sign() * raw.abs().log1p()).flatten(1)
        else:
            scaled = 2 * raw / float(space.high.max()) - 1
            planes = {"grey": scaled.unsqueeze(1), "first": scaled, "planes": scaled}.get(obs, scaled.movedim(-1, 1))
            planes = F.adaptive_avg_pool2d(planes, np.minimum(planes.shape[2:], 21).tolist())
            expected = F.pad(planes, (0, 3, 0, 3) if obs == "tiny" else (0, 0)).movedim(1, 3)
        torch.testing.assert_close(seen, expected)
        assert tasks.step(torch.tensor([0, 0]))[1].tolist() == [0.5, 0.5]
        while not tasks.finished:
            tasks.step(torch.tensor([0, 0]))


def test_whatever_meets_an_earlier_run_names_the_command():
    folder = old_run("format-3/pg-stopped")
    for attempt in (
        lambda: resume(pg, folder),
        lambda: plot.main(plot.Plot((folder,))),
        lambda: luck.main(luck.Luck(folder)),
        lambda: sweep.main(sweep.Sweep(("pg",), ("rktd",), out=Path()), []),
    ):
        with pytest.raises((SystemExit, pg.RunError), match=r"python benchmark/migrate\.py \S*old"):
            attempt()


def test_a_migrated_sweep_is_found_again_and_plotted_under_honest_names(capsys):
    folder = old_run("format-2")
    shutil.copytree(ROOT / "tests/format-3/hqca-surprise", folder / "surprise")
    migrate.main((folder,))
    flags = "--optimizer adam --learning-rate 1e-3 --layer-norm --hidden-size 8 --num-envs 2 --total-timesteps 240"
    scripts = "hqca --action-scale 0.2", "pg_reward_model --vf-coef 0.01 --reward-coef 0.01"
    sweep.main(sweep.Sweep(scripts, ("rktd",), (1,), out=folder), flags.split())
    assert "2 runs, 2 finished already" in capsys.readouterr().out
    plot.main(plot.Plot((folder,)))
    names = {line.split(" | ")[1] for line in capsys.readouterr().out.splitlines()[2:]}
    assert names == {"HQCA", "PG + reward model", "hqca_with_surprises"}


def test_saved_curves_are_upgraded_too(capsys):
    run = json.loads((ROOT / "tests/format-1/cca-full/args.json").read_text())
    curves = Path("curves.jsonl")
    curves.write_text(json.dumps(run | {"name": "a", "curves": {"global_step": [240], "score": [0.25]}}) + "\n")
    with pytest.raises(SystemExit, match=r"migrate\.py curves\.jsonl"):
        plot.main(plot.Plot((curves,)))
    migrate.main((curves,))
    plot.main(plot.Plot((curves,)))
    assert "| CCA | 1 | 2.4e+02 | 0.25 " in capsys.readouterr().out and Path("curves.jsonl.format1").exists()


def test_curves_of_format_4_keep_their_program():
    run = json.loads((ROOT / "tests/format-4/hqca/args.json").read_text())
    Path("curves.jsonl").write_text(json.dumps(run | {"name": "a", "program": "abc123", "curves": {}}))
    migrate.main((Path("curves.jsonl"),))
    assert json.loads(Path("curves.jsonl").read_text())["program"] == "abc123"


def test_a_damaged_run_is_named_and_left_alone_and_the_others_are_upgraded(capsys):
    folder = old_run("format-1")
    (folder / "cca-full/checkpoint.pt").write_bytes(b"PK")
    with pytest.raises(SystemExit, match="1 of 3"):
        migrate.main((folder,))
    assert "cca-full: not upgraded" in capsys.readouterr().err
    assert (folder / "cca-full/checkpoint.pt").read_bytes() == b"PK"
    assert checkpoint(folder / "hqca-full")["format"] == pg.FORMAT
