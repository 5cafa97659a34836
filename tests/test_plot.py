"""benchmark/plot.py, and how the tools read and write files."""

import json
from pathlib import Path

import folders
import luck
import numpy as np
import plot
import programs
import pytest
import sweep
from conftest import copy_of, resume, train
from PIL import Image

import pg
import qca


def fake_run(name, scores, total=1000, **settings):
    folder = Path("runs") / name
    folder.mkdir(parents=True)
    args = vars(qca.Args(**settings)) | {"total_timesteps": total}
    (folder / "args.json").write_text(json.dumps({"format": folders.FORMAT, "script": "qca", "args": args}))
    rows = "".join(f"{100 * i},{score}\r\n" for i, score in enumerate(scores, 1))
    (folder / "metrics.csv").write_text("global_step,score\r\n" + rows)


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
    assert "| QCA explore_coef=0 kappa=1 | 3 | 1e+03 | 0.9 [0.2, 1] | 7e+02 [5e+02, never] |" in table
    assert "| QCA explore_coef=0 kappa=0 | 1 | 1e+03 | 0.5 [0.5, 0.5] | never |" in table
    assert "| QCA explore_coef=0.3 kappa=1 | 1 | 1e+03 | 0.7 [0.7, 0.7] | never |" in table
    assert "| Random Key-to-Door | QCA without noise | 1 |" in table
    assert "short (500 of 1,000 steps)" in notes and "c again" in notes
    plot.main(plot.Plot((Path("saved.jsonl"),)))
    assert capsys.readouterr().out == table and Image.open("curves.png").width > 0


@pytest.mark.parametrize(
    ("steps", "final"), [([901, 950, 1000], "0.99"), ([800, 980, 1000], "1"), ([950, 1000], "0.5")]
)
def test_the_final_score_counts_a_row_by_its_steps_in_the_last_tenth(steps, final):
    curves = {"global_step": steps, "score": [0] + [1] * (len(steps) - 1)}
    assert plot.summary([{"curves": curves, "args": {"total_timesteps": 1000}}], None)[2].split()[0] == final


def test_the_final_score_is_the_one_that_the_run_printed(capsys):
    train(pg, env="CartPole-v1", total_timesteps=4000)  # more than 50 rows, of uneven widths
    printed = float(capsys.readouterr().out.splitlines()[-1].split()[1])
    plot.main(plot.Plot((Path("runs"),), save=Path("saved.jsonl")))
    assert f"| {printed:.3g} [" in capsys.readouterr().out
    assert plot.final_score(*plot.load((Path("saved.jsonl"),), None)) == pytest.approx(printed, abs=6e-4)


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


@pytest.mark.parametrize("seeds", [5, 10, 20])
def test_the_interval_holds_the_true_median_nine_times_in_ten(seeds):
    samples = np.random.default_rng(0).normal(size=(1000, seeds))
    intervals = [json.loads(plot.median_interval(list(row), ".6f").split(" ", 1)[1]) for row in samples]
    assert 0.9 <= np.mean([low < 0 < high for low, high in intervals]) < 0.99


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (
            lambda: luck.main(luck.Luck(train(pg, run_dir="a", total_timesteps=1), out=Path("file"))),
            "cannot write file.episode.gif",
        ),
        (lambda: sweep.main(sweep.Sweep(("pg",), out=Path("file")), []), "cannot write .*file"),
        (lambda: plot.main(plot.Plot((Path("runs"),), Path("file/a.png"))), "cannot write file.a.png"),
        (lambda: plot.main(plot.Plot((Path("runs"),), save=Path("runs"))), "runs: it is a folder"),
        (lambda: plot.main(plot.Plot((Path("runs"),), Path("curves.jsonl"))), "--out must end in one of .*png"),
    ],
)
def test_an_unusable_output_path_is_refused_before_any_work(start, cause, monkeypatch):
    for module, work in ((luck, "play"), (sweep, "run_locally"), (plot, "draw")):
        monkeypatch.setattr(module, work, lambda *_: pytest.fail("the work began"))
    fake_run("a", [0] * 10)
    Path("file").write_text("kept")
    with pytest.raises(SystemExit, match=cause):
        start()
    assert Path("file").read_text() == "kept"


@pytest.mark.parametrize(
    "resave",
    [
        bytes.rstrip,
        lambda x: b"\xef\xbb\xbf" + x,
        lambda x: x.replace(b"\r", b"") + b"\n,,,\n",
        lambda x: x.replace(b",", b" , "),
        lambda x: b"\n".join(x.splitlines()[:1] + x.splitlines()[:0:-1]),
    ],
    ids=["no final newline", "byte-order mark", "empty rows", "padded cells", "sorted another way"],
)
def test_a_table_that_was_saved_again_reads_the_same(resave):
    table = train(pg) / "metrics.csv"
    expected = folders.read_rows(table.parent)
    table.write_bytes(resave(table.read_bytes()))
    assert folders.read_rows(table.parent) == expected
    assert [row["global_step"] for row in expected] == [120, 240, 360, 480, 600]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("args.json", '{"lr": 0.1}'),
        ("args.json", '{"format": 6, "scr'),
        ("args.json", "[]"),
        ("metrics.csv", "epoch,loss\n1,2\n"),
        ("metrics.csv", "global_step;score\n1;2\n"),
        ("metrics.csv", "global_step,score\n1\n2,3\n"),
        ("metrics.csv", "global_step,score\n1000,1\n,1\n"),
    ],
)
def test_a_damaged_run_is_named_and_the_others_are_drawn(name, text, capsys):
    fake_run("a", [0] * 10)
    fake_run("b", [1] * 10, seed=2)
    Path("runs/a", name).write_text(text)
    plot.main(plot.Plot((Path("runs"),)))
    table, notes = capsys.readouterr()
    assert f"runs/a/{name} is damaged or is not ours" in notes and "| QCA | 1 | 1e+03 | 1 [1, 1] |" in table


@pytest.mark.parametrize("text", ['{"format": 6, "scr', '{"text": "a corpus"}'])
def test_foreign_or_cut_curves_are_named(text):
    Path("saved.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=r"saved\.jsonl is damaged or is not ours"):
        plot.main(plot.Plot((Path("saved.jsonl"),)))


def test_two_programs_are_not_averaged_unless_the_user_vouches_for_them(capsys):
    edit = "baseline = values", "baseline = values / 2"
    before, after = programs.script(copy_of("pg", "a/mine.py")), programs.script(copy_of("pg", "b/mine.py", edit))
    resume(after, train(before, seed=1))  # finished already, so the edit trained nothing
    train(before, seed=2)
    train(after, seed=3)
    resume(after, train(before, seed=4, total_timesteps=120), total_timesteps=600)

    def lines(**options):
        capsys.readouterr()
        plot.main(plot.Plot((Path("runs"),), **options))
        cells = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
        return sorted((name.split("=")[0], int(seeds)) for _, name, seeds, *_ in cells)

    assert lines() == [("mine program", 1), ("mine program", 2), ("mine, edited mid-run", 1)]
    assert lines(same_program=True) == [("mine", 4)]


@pytest.fixture
def figures(monkeypatch):
    """The figures that have been saved."""
    saved, savefig = [], plot.Figure.savefig
    monkeypatch.setattr(plot.Figure, "savefig", lambda *x, **options: [saved.append(x[0]), savefig(*x, **options)])
    return saved


def test_each_seed_shows_a_collapse_that_the_median_hides(figures):
    scores = [[1] * 10, [0.5] * 10, [1] * 4 + [0] + [1] * 5]
    for seed, curve in enumerate(scores):
        fake_run(str(seed), curve, seed=seed)
    for each_seed in (False, True):
        plot.main(plot.Plot((Path("runs"),), each_seed=each_seed))
    median, seeds = ([list(line.get_ydata()) for line in figure.axes[0].lines] for figure in figures)
    assert median == [[1] * 4 + [0.5] + [1] * 5] and sorted(seeds) == sorted(scores)
    assert len(figures[1].axes[0].get_legend().get_texts()) == 1


def test_each_variant_has_its_name_in_the_legend_as_text_and_a_colour_of_its_own(figures):
    for i, name in enumerate(["qca", "_mixed", "$a_$", "qca"]):
        fake_run(str(i), [0] * 10, exp_name=name, kappa=i)
    plot.main(plot.Plot((Path("runs"),)))
    legend = figures[0].axes[0].get_legend()
    names = [text.get_text().strip().removesuffix(", n=1") for text in legend.get_texts()]
    assert names == ["QCA kappa=0", "_mixed", r"\$a_\$", "QCA kappa=3"]
    assert len({line.get_color() for line in legend.get_lines()}) == 4


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_long_legend_leaves_room_for_the_curves():
    for i in range(40):
        fake_run(str(i), [0] * 10, kappa=i, learning_rate=i, ent_coef=i / 7)
    plot.main(plot.Plot((Path("runs"),)))  # matplotlib warns when the axes collapse
    assert Image.open("curves.png").height > 800
