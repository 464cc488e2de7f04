import re

import pytest

from ewc_nb import load_results
from ewc_nb.experiments.results import stored_presets
from ewc_nb.experiments.summary import best
from helpers import ROOT


def test_the_examples_for_your_own_model_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-model.md").read_text("utf-8"), re.DOTALL)
    exec("\n".join(blocks), {})
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("We used online EWC", "Audit of their_fisher", "Use λ ="))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
        assert [link for link in links if not (page.parent / link).exists()] == [], page.name


@pytest.mark.parametrize("preset", stored_presets())
def test_the_results_page_has_the_stored_numbers(preset):
    page = (ROOT / "docs/results.md").read_text("utf-8")
    for name, row in best(load_results(preset)).iterrows():
        assert f"| {name} | {row.percent:.2f} ± {row['sem']:.2f} |" in page
