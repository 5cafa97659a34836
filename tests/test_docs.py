"""The docs' code runs, and what they name exists."""

import json
import re
import shlex
import subprocess

import sweep
import tyro
from conftest import ROOT
from folders import ADDED, MACHINE, script

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_loop_in_the_docs_finds_the_best_arm_with_little_variance():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/copying.md").read_text(encoding="utf-8"), re.S)
    names = {}
    exec(code, names)
    assert names["logits"].softmax(0)[2] > 0.9
    assert names["advantage"].var() < 0.01 * names["returns"].var()


def test_the_documented_sweeps_ask_for_the_runs_whose_curves_are_saved():
    results = (ROOT / "docs/results.md").read_text(encoding="utf-8").split("## The paper's full grid")[0]
    demo = (ROOT / "README.md").read_text(encoding="utf-8").split("<!-- ci: demo -->")[1]
    blocks = re.findall(r"```sh\n(.*?)```", results, re.S) + re.findall(r"```sh\n(.*?)```", demo, re.S)[:1]
    echo = 'python() { printf "%q " "$@"; echo; }\n'
    lines = subprocess.check_output(["bash", "-euc", echo + "".join(blocks)], text=True).splitlines()
    commands = [flags for tool, *flags in map(shlex.split, lines) if tool == "benchmark/sweep.py"]
    saved = [json.loads(line) for path in ROOT.glob("benchmark/results/*.jsonl") for line in path.open()]
    saved = [{"script": run["script"], "hindsight": "full"} | ADDED | run["args"] for run in saved]
    unbacked = []
    for flags in commands:
        for run in sweep.plan(*tyro.cli(sweep.Sweep, args=flags, return_unknown_args=True)):
            name = run.folder.name.split("__")[-3]
            args = json.loads(json.dumps(vars(tyro.cli(script(name).Args, args=run.argv[1:]))))
            asked = {key: value for key, value in args.items() if key not in MACHINE and value is not None}
            if not any((asked | {"script": name}).items() <= have.items() for have in saved):
                unbacked.append(shlex.join(run.argv))
    assert len(commands) > 10 and not unbacked, "\n".join(unbacked)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
