import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from ewc_nb import load_results
from ewc_nb.results.loading import STORED, stored_presets
from helpers import ROOT


class Plugin:
    """Stands in for a library's strategy object, which makes its own loader and wraps the tensors that it returns."""

    def compute_importances(self, model, criterion, optimizer, dataset, device, batch_size):
        found = {name: SimpleNamespace(data=torch.zeros_like(p)) for name, p in model.named_parameters()}
        loader = DataLoader(dataset, batch_size)
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x.to(device)), y.to(device)).backward()
            for name, p in model.named_parameters():
                found[name].data += p.grad**2 / len(loader)
        return found


def test_the_examples_for_your_own_model_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/own-model.md").read_text("utf-8")  # test_training_loops.py runs the rest
    blocks = re.findall(r"```python\n(.*?)```", page.partition("## Tokens and pixels")[0], re.DOTALL)
    exec("\n".join(blocks), {"plugin": Plugin()})
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("We used online EWC", "Audit of their_fisher", "Use λ ="))
    assert re.search(r"Audit of plugins_fisher.*Nearest estimator +BATCHED", printed, re.DOTALL)


@pytest.mark.slow
def test_a_training_loop_goes_from_its_example_to_a_figure_and_a_table(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sweeps.md").read_text("utf-8"), re.DOTALL)
    (loop,) = [block for block in blocks if "TrainingLoop(" in block]
    (report,) = [block for block in blocks if "to_latex" in block]
    exec(loop.replace("seeds=3", "seeds=2") + report.replace('"digits"', '"study.csv"'), {})
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("accuracy minus NO EWC", r"95\% interval", "our own training loop"))
    exec(loop.replace("seeds=3", "seeds=1").replace("lr=0.05", "lr=1e20").replace("study.csv", "nan.csv"), names := {})
    assert set(names["runs"].status) == {"diverged"}  # also the run without EWC, which never calls consolidate


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    dead = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
                dead.append(f"{page.name}: {path}#{anchor}")
    assert dead == []


def test_the_results_pages_tables_are_those_of_the_stored_rows():
    script = runpy.run_path(ROOT / "scripts/refresh_results.py")
    page = script["PAGE"].read_text("utf-8")
    emptied = re.sub(r"(?<=-->)\s+\|.*?(?=<!-- end)", "", page, flags=re.DOTALL)
    assert emptied != page == script["refreshed"](emptied), "run python scripts/refresh_results.py"
    assert all(f" {preset} -->" in page for preset in stored_presets())


@pytest.mark.parametrize("preset", stored_presets())
def test_the_stored_seeds_are_the_first_ones_and_only_the_last_are_unfinished(preset):
    runs = load_results(STORED / f"{preset}.csv")
    for _, group in runs[runs.estimator != "NO EWC"].groupby(["normalize", runs.family == "SIGNS"]):
        sizes = group.groupby("seed").size()
        assert sizes.index.tolist() == list(range(len(sizes)))
        assert (sizes == sizes[0]).is_monotonic_decreasing
