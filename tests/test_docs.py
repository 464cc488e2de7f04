import re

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
