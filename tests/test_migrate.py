"""Runs of every released format open whole after benchmark/migrate.py. The releases themselves wrote the fixtures."""

import importlib
import json
import shutil
from pathlib import Path

import migrate
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import FIXTURES, checkpoint, contents, metrics, python, resume, run_here, train
from filelock import FileLock
from my_tasks import SPACES

import envs
import pg
import pg_reward_model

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
    "format-5/cca-hvktd": "cca",
    "format-5/drl-planes": "drl",
    "format-5/fqca-picture": "fqca",
    "format-5/hqca": "hqca",
    "format-5/pg-batch": "pg",
    "format-5/pg-combinatorial": "pg",
    "format-5/qca-vector": "qca",
    "format-5/reward-model": "pg_reward_model",
}


def old_run(name):
    return Path(shutil.copytree(FIXTURES / name, "old"))


def by_name(saved):
    """Each weight with its optimiser state, flattened. The encoder's go by their order, as names have moved."""
    return {
        f"encoder.{i}" if name.startswith("encoder") else name.removesuffix("_l0"): [
            x.flatten() for x in (weight, *saved["optimizer"].get(i, {}).values())
        ]
        for i, (name, weight) in enumerate(saved["agent"].items())
    }


@pytest.mark.parametrize(("name", "now"), RUNS.items())
def test_an_earlier_run_keeps_its_rows_weights_optimiser_and_original_and_goes_on(name, now, capsys):
    folder, script = old_run(name), importlib.import_module(now)
    rows, before, original = metrics(folder), checkpoint(folder), (folder / "checkpoint.pt").read_bytes()
    migrate.main((folder,))
    assert (folder / f"checkpoint.{name[:8].replace('-', '')}.pt").read_bytes() == original
    old, new = by_name(before), by_name(checkpoint(folder))
    assert {key.split(".")[0] for key in new.keys() - old.keys()} <= {"phases", "reward_model", "factors", "gates"}
    assert old.keys() == new.keys() or now == "pg_reward_model"
    kept = {key for key in old.keys() & new.keys() if not key.startswith("reward_model")}  # which has its own test
    torch.testing.assert_close({key: new[key] for key in kept}, {key: old[key] for key in kept}, rtol=0, atol=0)
    upgraded = metrics(folder)
    assert all(was.items() <= row.items() for was, row in zip(rows, upgraded, strict=False))
    assert upgraded[-1]["global_step"] == before["step"]

    about = json.loads((folder / "args.json").read_text())
    assert about == {key: checkpoint(folder)[key] for key in ("format", "script", "args", "versions")}
    assert about["versions"] == json.loads((FIXTURES / name / "args.json").read_text())["versions"]
    assert about["args"].keys() == vars(script.Args()).keys() - {"device", "run_dir", "resume"}

    migrate.main((folder,))
    assert json.loads((folder / "args.json").read_text()) == about and len(list(folder.glob("*.pt"))) == 2
    longer = metrics(resume(script, folder, total_timesteps=before["args"]["total_timesteps"] + 120))
    assert longer[: len(upgraded)] == upgraded and longer[-1]["global_step"] > before["step"]
    assert "nan" not in capsys.readouterr().out


@pytest.mark.parametrize("name", [name for name in RUNS if (FIXTURES / name / "continued.csv").exists()])
def test_a_migrated_run_goes_on_as_it_did_in_its_own_release(name, monkeypatch):
    """continued.csv is the metrics.csv that the run's own release wrote when it resumed the run.

    The reward model has gained weights since, which are held still here.
    """

    def with_new_weights_held(agent, args, make=pg_reward_model.make_optimizer):
        for weight in (*agent.factors.parameters(), *agent.gates):
            weight.register_hook(torch.zeros_like)
        agent.reward_model[0].weight.register_hook(lambda gradient: F.pad(gradient[:, 1:], (1, 0)))
        return make(agent, args)

    monkeypatch.setattr(pg_reward_model, "make_optimizer", with_new_weights_held)
    folder = old_run(name)
    migrate.main((folder,))
    Path("was").mkdir()
    shutil.copy(folder / "continued.csv", "was/metrics.csv")
    expected = metrics("was")
    resume(importlib.import_module(RUNS[name]), folder, total_timesteps=expected[-1]["global_step"])
    assert len(expected) > len(metrics(FIXTURES / name)) + 1
    for was, row in zip(expected, metrics(folder), strict=True):
        assert row == pytest.approx(was, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", [name for name, now in RUNS.items() if now == "pg_reward_model" and name < "format-5"])
def test_a_reward_model_with_one_hidden_layer_predicts_what_it_did(name):
    folder, script = old_run(name), pg_reward_model
    weights = [weight for key, weight in checkpoint(folder)["agent"].items() if key.startswith("reward_model")]
    migrate.main((folder,))
    args = script.Args(**checkpoint(folder)["args"], device="cpu")
    agent, tasks = script.build(args, checkpoint(folder))
    e = script.rollout(agent, tasks)
    was = torch.zeros_like(e.rewards)
    for _ in e.rewards:  # a state reads the previous reward, so each pass settles one more step's prediction
        steps = torch.cat(
            [agent(e.observations, was)[0], e.observations.flatten(2), e.next_observations.flatten(2)], -1
        )
        predictions = F.linear(F.linear(steps, *weights[:2]).relu(), *weights[2:]).detach()
        was = predictions.gather(-1, e.actions.unsqueeze(-1)).squeeze(-1)
    assert was.square().mean() > 1e-6
    assert script.compute_loss(agent, e._replace(rewards=was), args)[1]["reward_loss"] < 1e-12


def test_batches_since_the_last_row_become_a_row():
    folder = old_run("format-3/pg-stopped")
    (folder / "args.json").write_text('{"cut')  # the checkpoint has all that is needed
    sums = checkpoint(folder)["sums"]
    migrate.main((folder,))
    assert metrics(folder)[-1]["score"] == pytest.approx(sums["score"] / sums["batches"])


def test_a_seed_gives_the_numbers_that_it_gave_in_format_5():
    rows = metrics(train(pg, env="combinatorial", total_timesteps=520))
    for was, row in zip(metrics(FIXTURES / "format-5/pg-combinatorial"), rows, strict=True):
        assert row == pytest.approx(was, rel=1e-3)


def test_an_upgrade_that_was_stopped_is_finished_by_the_next():
    folder = old_run("format-3/pg-stopped")
    migrate.main((folder,))
    finished = {name: (folder / name).read_bytes() for name in ("args.json", "metrics.csv")}
    for name in finished:
        shutil.copy(FIXTURES / "format-3/pg-stopped" / name, folder)
    migrate.main((folder,))
    assert {name: (folder / name).read_bytes() for name in finished} == finished


def test_a_run_that_is_in_use_is_left_alone():
    folder = old_run("format-5/hqca")
    with FileLock(folder / ".lock"):
        before = contents(folder)
        with pytest.raises(SystemExit, match="1 of 1"):
            migrate.main((folder,))
        assert contents(folder) == before


@pytest.mark.parametrize("obs", ["vector", "dict", "image", "first", "tiny", "grey", "large", "planes", "unbounded"])
def test_a_migrated_run_sees_the_inputs_that_it_was_trained_on(obs):
    space, saved = SPACES[obs], migrate.upgrade_task(migrate.fixed_inputs(SPACES[obs]))
    tasks = envs.make("my_tasks:Toy-v0", 2, "cpu", reward_scale=0.5, env_kwargs=[f"obs={obs}"], saved=saved)
    for _ in range(2):  # the statistics must not move
        seen = tasks.reset()[0]
        raw = torch.tensor(np.array(tasks.task.views)).float()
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


INPUTS = torch.load(FIXTURES / "format-5-inputs.pt")


@pytest.mark.parametrize("task", INPUTS)
def test_a_migrated_task_gives_the_observations_and_rewards_that_release_0_8_1_gave(task):
    """That release saved each task's state, and then played the two batches below."""
    env, *kwargs = task.split()
    old = checkpoint(FIXTURES / "format-5/qca-vector") | {"task": INPUTS[task]["task"]}
    old["args"] |= {"env": env, "env_kwargs": kwargs}
    new = migrate.upgrade_checkpoint(old)
    tasks = envs.make(new["args"]["env"], 4, "cpu", env_kwargs=new["args"]["env_kwargs"], gamma=0.9, saved=new["task"])
    given = []
    for seed in (1, 2):
        given.append(tasks.reset(seed=seed)[0].flatten())
        while not tasks.finished:
            obs, rewards, *_ = tasks.step(torch.arange(4) % 2)
            given += [obs.flatten(), rewards]
    torch.testing.assert_close(torch.cat(given), INPUTS[task]["given"], rtol=0, atol=0)


def test_whatever_meets_an_earlier_run_names_the_command_that_then_lets_it_work():
    old_run("format-5/pg-combinatorial")
    commands = "pg.py --run-dir old --resume", "benchmark/plot.py old", "benchmark/luck.py old --episodes 4"
    for command in (*commands, "benchmark/sweep.py --scripts pg --envs rktd --out ."):
        with pytest.raises(SystemExit, match=r"python benchmark/migrate\.py \S*old"):
            run_here(command)
    assert python("benchmark/migrate.py old").returncode == 0
    for command in commands:
        run_here(command)


def test_a_migrated_sweep_is_found_again_and_plotted_under_honest_names(capsys):
    folder = old_run("format-2")
    shutil.copytree(FIXTURES / "format-3/hqca-surprise", folder / "surprise")
    migrate.main((folder,))
    before = contents(folder)
    run_here(
        "benchmark/sweep.py --scripts 'hqca --action-scale 0.2' 'pg_reward_model --vf-coef 0.01 --reward-coef 0.01'"
        " --envs rktd --seeds 1 --out old --optimizer adam --learning-rate 1e-3 --layer-norm --hidden-size 8"
        " --num-envs 2 --total-timesteps 240 --discount-gradient"
    )
    assert {path: path.read_bytes() for path in folder.rglob("*.pt")}.items() <= before.items()
    capsys.readouterr()
    run_here("benchmark/plot.py old")
    names = {line.split(" | ")[1] for line in capsys.readouterr().out.splitlines()[2:]}
    assert names == {"HQCA", "PG + reward model", "hqca_with_surprises"}


def test_saved_curves_are_upgraded_too(capsys):
    run = json.loads((FIXTURES / "format-1/cca-full/args.json").read_text())
    curves = Path("curves.jsonl")
    curves.write_text(json.dumps(run | {"name": "a", "curves": {"global_step": [240], "score": [0.25]}}) + "\n")
    with pytest.raises(SystemExit, match=r"migrate\.py curves\.jsonl"):
        run_here("benchmark/plot.py curves.jsonl")
    migrate.main((curves,))
    run_here("benchmark/plot.py curves.jsonl")
    assert "| CCA | 1 | 2.4e+02 | 0.25 " in capsys.readouterr().out and Path("curves.jsonl.format1").exists()


@pytest.mark.parametrize("name", ["format-4/hqca", "format-5/hqca"])
def test_curves_keep_their_program_and_get_the_settings_of_a_migrated_folder(name):
    folder = old_run(name)
    kept = {"name": "a", "program": "abc123", "curves": {"score": [0.5]}, "commits": ["c0ffee"]}
    Path("curves.jsonl").write_text(json.dumps(json.loads((folder / "args.json").read_text()) | kept))
    migrate.main((Path("curves.jsonl"), folder))
    assert json.loads(Path("curves.jsonl").read_text()) == json.loads((folder / "args.json").read_text()) | kept


def test_a_damaged_run_is_named_and_left_alone_and_the_others_are_upgraded(capsys):
    folder = old_run("format-1")
    (folder / "cca-full/checkpoint.pt").write_bytes(b"PK")
    with pytest.raises(SystemExit, match="1 of 3"):
        migrate.main((folder,))
    assert "cca-full: not upgraded" in capsys.readouterr().err
    assert (folder / "cca-full/checkpoint.pt").read_bytes() == b"PK"
    assert checkpoint(folder / "hqca-full")["format"] == pg.FORMAT
