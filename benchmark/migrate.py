"""Upgrade runs of earlier releases in place. This file alone knows formats 1 to 5.

    python benchmark/migrate.py runs

It takes run folders, folders of them, and curves that plot.py saved. Each original checkpoint or file of curves stays
beside the new one, as checkpoint.format5.pt or curves.jsonl.format5.
"""

import json
import math
import re
import shutil
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from folders import FORMAT, NO_SOURCE, Run
from gymnasium import spaces
from programs import script

pg = script("pg")
envs = pg.envs
reward_model = script("pg_reward_model")
ACTOR = "encoder", "lstm", "torso", "policy", "value"
PLACE = "device", "run_dir", "resume"  # up to format 5, args.json and saved curves had these settings too
# For each setting that an earlier format lacks, the value that describes what its runs did.
ADDED = {"discount_gradient": True, "explore_coef": 0.0, "explore_steps": 1e7, "max_grad_norm": None, "bf16": False}
ADDED |= {"num_workers": 1, "gae_lambda": 1.0}


def quoted(pair: str) -> str:
    """Up to format 5, name=no gave the task the text "no". It now needs quotes to do so."""
    name, _, text = (part.strip() for part in pair.partition("="))
    return f"{name}={text!r}" if text.lower() in envs.SWITCHES else pair


def upgrade_settings(run: Run) -> Run:
    """The `format`, `script` and `args` of today, for a checkpoint or saved curves."""
    name = run["script"]
    args = ADDED | {"exp_name": name} | {key: value for key, value in run["args"].items() if key not in PLACE}
    args["env_kwargs"] = [quoted(pair) for pair in envs.merge_kwargs(args["env_kwargs"])]
    if f"{args['env']}-v0" in envs.IDS:
        args["env"] = f"envs:{args['env']}-v0"  # RKTD was the one-copy view, and now means rktd
    if run["format"] >= 4:
        return {"format": FORMAT, "script": name, "args": args}
    if args["env"] in envs.TASKS:
        args["reward_scale"] = None
    elif args["env"] in envs.IDS:
        args["env"] = f"envs:{args['env']}"  # the one-copy view that it was trained on
    if name in ("cca", "hqca") and args.pop("hindsight", "full") == "surprise":
        # CCA's form is pg_reward_model.py. HQCA's rows came from another estimator, and keep a name of their own.
        args["exp_name"] = "pg_reward_model" if name == "cca" else "hqca_with_surprises"
        args["exp_name"] += "_format_1" * (run["format"] == 1)  # which read them with an LSTM
        args["reward_coef"] = args["residual_coef" if name == "cca" else "hindsight_coef"]
        args = {key: value for key, value in args.items() if hasattr(reward_model.Args, key)}
        name = "pg_reward_model"
    return {"format": FORMAT, "script": name, "args": args}


def fixed_inputs(space: Any) -> dict[str, Any]:
    """Statistics that never move, with which a task gives the inputs of formats 1 to 3.

    Those scaled a bounded image by its bounds and averaged it down to 21 pixels a side, and left all else unscaled.
    """
    bounded = isinstance(space, spaces.Box) and space.is_bounded() and (space.low < space.high).all()
    if bounded and (len(space.shape) == 3 or (len(space.shape) == 2 and space.dtype == np.uint8)):
        bounds = torch.tensor(np.array([np.atleast_3d(space.low), np.atleast_3d(space.high)], float))
        channel_axis = 2 if bounds.shape[3] in (1, 3) or bounds.shape[3] <= bounds.shape[1] else 0
        bounds = bounds.movedim(1 + channel_axis, 1)
        height, width = (min(side, 21) for side in bounds.shape[2:])
        low, high = F.adaptive_avg_pool2d(bounds, (height, width)).movedim(1, 3)
        layout: Any = channel_axis, (height, width)
    else:
        low, high = torch.tensor([[-1.0], [1.0]], dtype=torch.float64)
        layout = None, ()
    moments = torch.stack([torch.ones_like(low), (low + high) / 2, ((high - low) / 2).square()])
    return {"layout": layout, "learning": False, "moments": {"observation": moments}}


def upgrade_rows(old: dict[str, Any], horizon: float) -> list[dict[str, float]]:
    """The rows with their counts of episodes, and the batches since the last as one more."""
    rows, sums = list(old["rows"]), dict(old["sums"])
    if sums:
        batches, speed = sums.pop("batches"), round(sums.pop("steps") / sums.pop("seconds"))
        rows.append({"global_step": old["step"], **{name: x / batches for name, x in sums.items()}, "SPS": speed})
    steps = np.diff([0, *(row["global_step"] for row in rows)]).tolist()
    return [row | {"episodes": count // horizon} for row, count in zip(rows, steps, strict=True)]


def with_convolutions(old: dict[str, Any]) -> dict[str, Any]:
    """Up to format 4 a convolution was two modules: one cut out patches, and a linear layer read them."""
    if "encoder.3.0.weight" not in old["agent"]:
        return old
    moved = {"encoder.1.0.": "encoder.0.", "encoder.3.0.": "encoder.1.", "encoder.5.": "encoder.3."}
    moved |= {"encoder.6.": "encoder.4."}
    weights = {}
    states = dict(old["optimizer"])
    for i, (name, weight) in enumerate(old["agent"].items()):
        if name in ("encoder.1.0.weight", "encoder.3.0.weight"):
            weight = weight.unflatten(1, (-1, 3, 3))
            if i in states:
                states[i] = {key: x.view_as(weight) if x.ndim else x for key, x in states[i].items()}
        start = next((start for start in moved if name.startswith(start)), "")
        weights[moved.get(start, "") + name.removeprefix(start)] = weight
    return old | {"agent": weights, "optimizer": states}


def with_task_and_rows(old: dict[str, Any], args: dict[str, Any]) -> dict[str, Any]:
    """What format 4 added to a checkpoint, and what it kept."""
    new = {name: old[name] for name in ("agent", "optimizer", "rng", "step")}
    papers = args["env"] in envs.TASKS
    with closing(envs.make(args["env"], 1, "cpu", env_kwargs=args["env_kwargs"], saved={"learning": False})) as tasks:
        new["task"] = {} if papers else fixed_inputs(tasks.task.copies.space)
    new["rows"] = upgrade_rows(old, tasks.horizon if papers else math.nan)  # a Gymnasium task's were not counted
    return new


def with_waves(old: dict[str, Any]) -> dict[str, Any]:
    """Format 5's reward model, set to predict what the old one did. Its optimiser state starts afresh.

    Up to format 4 the model had one hidden layer and no waves, and networks that are now gone stood beside it.
    """
    weights = old["agent"]
    first = weights["reward_model.0.weight"]
    width, inputs = first.shape
    torch.manual_seed(old["args"]["seed"])
    phases = reward_model.mlp(inputs - width, width, gain=30).state_dict(prefix="phases.")
    model = {
        "reward_model.0.weight": F.pad(first, (0, width)),
        "reward_model.0.bias": weights["reward_model.0.bias"],
        "reward_model.2.weight": torch.eye(width),
        "reward_model.2.bias": torch.zeros(width),
        "reward_model.4.weight": 10 * weights["reward_model.2.weight"],
        "reward_model.4.bias": 10 * weights["reward_model.2.bias"],
    }
    actor = {name: weight for name, weight in weights.items() if name.startswith(ACTOR)}  # the first, in every script
    states = {i: state for i, state in old["optimizer"].items() if i < len(actor)}
    return {"agent": actor | phases | model, "optimizer": states}


def with_gates(old: dict[str, Any]) -> dict[str, Any]:
    """Today's reward model, predicting what format 5's did: each gate and factor is 1, and the end has no weight."""
    weights, states = dict(old["agent"]), dict(old["optimizer"])
    name = "reward_model.0.weight"
    first = list(weights).index(name)
    weights[name] = F.pad(weights[name], (1, 0))
    width, inputs = weights[name].shape
    added = {
        "factors.weight": torch.zeros(2 * width, inputs),
        "factors.bias": torch.ones(2 * width),
        "gates.0": torch.zeros(inputs - width),
        "gates.1": torch.zeros(width),
    }
    if first in states:
        state = states[first]
        states[first] = {key: F.pad(x, (1, 0)) if x.ndim else x for key, x in state.items()}
        # With no record of a gradient's size, RMSprop's first steps are ten times too long and upset a trained model.
        # So the new weights borrow the first layer's mean square, but not Adam's momentum.
        for i, weight in enumerate(added.values(), len(weights)):
            states[i] = {
                key: torch.full_like(weight, 0 if key == "exp_avg" else x.mean()) if x.ndim else x.clone()
                for key, x in state.items()
            }
    return {"agent": weights | added, "optimizer": states}


def with_layer_numbers(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Up to format 5 each LSTM was an nn.LSTMCell, whose weights have nn.LSTM's order but no _l0 in their names."""
    return {re.sub(r"^(backward_)?lstm\.\w+", r"\g<0>_l0", name): weight for name, weight in weights.items()}


def upgrade_task(old: dict[str, Any]) -> dict[str, Any]:
    """The state of a user's task. Up to format 5 its values were cast and its planes were clipped, and they still are.

    Its mean reward was removed only if every episode had had the same length.
    """
    moments = dict(old["moments"])
    _, mean, variance = moments.pop("length", torch.zeros(3, 1))
    return old | {"moments": moments, "usual_length": int(mean) if variance == 0 else 0, "lossy": True}


def upgrade_checkpoint(old: dict[str, Any]) -> dict[str, Any]:
    """Apply each later format's changes in turn. The optimiser's state is stored by a weight's position."""
    new = old | upgrade_settings(old)
    if old["format"] <= 3:
        new = upgrade_settings(old) | with_task_and_rows(old, new["args"])
    if old["format"] <= 4:
        new = with_convolutions(new)
    if old["format"] <= 4 and new["script"] == "pg_reward_model":
        new |= with_waves(new)
    if new["script"] == "pg_reward_model":
        new |= with_gates(new)
    if new["task"]:
        new["task"] = upgrade_task(new["task"])
    return new | {"agent": with_layer_numbers(new["agent"])}


def upgrade_folder(folder: Path) -> str:
    path = folder / "checkpoint.pt"
    with FileLock(folder / ".lock", timeout=0):
        old = torch.load(path, "cpu", weights_only=True)
        if old["format"] == FORMAT:
            pg.save(folder, old)  # finishes an upgrade that was stopped after it had replaced the checkpoint
        if old["format"] >= FORMAT:
            return f"format {old['format']} already"
        new: dict[str, Any] = upgrade_checkpoint(old) | {"versions": {}}
        with suppress(OSError, ValueError, KeyError):  # a damaged args.json loses only the libraries' versions
            new["versions"] = json.loads((folder / "args.json").read_bytes())["versions"]
        shutil.copy2(path, folder / f"checkpoint.format{old['format']}.pt")
        pg.save(folder, new)
    return f"upgraded, a run of {new['script']}.py"


def upgrade_curves(path: Path) -> str:
    runs = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    oldest = min(run["format"] for run in runs)
    if oldest >= FORMAT:
        return f"format {oldest} already"
    runs = [{"program": NO_SOURCE} | run | upgrade_settings(run) if run["format"] < FORMAT else run for run in runs]
    shutil.copy2(path, f"{path}.format{oldest}")
    path.write_text("".join(json.dumps(run, separators=(",", ":")) + "\n" for run in runs))
    return "upgraded"


def main(paths: tuple[Path, ...], /) -> None:
    """Upgrade runs of earlier releases in place, keeping each original checkpoint.

    Args:
        paths: run folders, folders of them, or .jsonl files from plot.py --save
    """
    found = [path for path in paths if path.is_file() and path.suffix == ".jsonl"]
    found += [file.parent for path in paths for file in sorted(path.rglob("checkpoint.pt"))]
    if not found:
        sys.exit(f"error: no checkpoint.pt or saved curves in {' '.join(map(str, paths))}")
    failures = 0
    for path in found:
        try:
            print(f"{path}: {upgrade_folder(path) if path.is_dir() else upgrade_curves(path)}")
        except Exception as error:  # one damaged or foreign run must not hold back the others
            print(f"{path}: not upgraded: {error!r}", file=sys.stderr)
            failures += 1
    if failures:
        sys.exit(f"error: {failures} of {len(found)} could not be upgraded")


if __name__ == "__main__":
    tyro.cli(main)
