"""The docs' code runs, and what they name exists."""

import re

from conftest import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_loop_in_the_docs_finds_the_best_arm_with_little_variance():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/copying.md").read_text(encoding="utf-8"), re.S)
    names = {}
    exec(code, names)
    assert names["logits"].softmax(0)[2] > 0.9
    assert names["advantage"].var() < 0.01 * names["returns"].var()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
