"""What the prose of 09_beyond_the_diagonal.ipynb says, and its K-FAC against the definition and against a peer."""

import runpy
import shutil

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ewc_nb.course import best, curves, fisher_diagonal, load_results, paired, stored_permuted_digits, sweep
from ewc_nb.results.loading import STORED, stored_runs
from helpers import ROOT


def live_claims(v):
    whole, diagonal, kfac = v["matrices"].values()
    assert whole.shape == (103, 103)
    scale = whole.diag().sqrt().outer(whole.diag().sqrt())
    within_layers = (kfac != 0) & (diagonal == 0)
    assert ((whole / scale).abs() > 0.1).float().mean() > 0.3
    assert torch.corrcoef(torch.stack([(whole / scale)[within_layers], (kfac / scale)[within_layers]]))[0, 1] > 0.6

    by_whole, by_kfac, by_diagonal = v["predicted"].values()
    assert v["real"][0] == approx(by_whole * v["fractions"][0] ** 2, rel=0.1)
    assert by_diagonal < by_kfac < by_whole
    assert by_kfac / by_diagonal > by_whole / by_kfac
    assert v["from_diagonal"] > 5
    assert v["from_diagonal"] > max(v["from_parabola"], 1 / v["from_parabola"])
    fisher = fisher_diagonal(v["old_model"], v["old_inputs"])
    old, new = (dict(v[name].named_parameters()) for name in ("old_model", "new_model"))
    assert by_diagonal == approx(
        sum((f * (new[k] - old[k]) ** 2).sum().item() for k, f in fisher.items()) / 2, rel=1e-3
    )
    assert sum(f.numel() for f in fisher.values()) == 8970

    kept = v["cost_table"]["numbers kept"]
    assert round(kept["kfac"] / kept["EXACT"], 1) == 1.7
    assert 0.9 < kept["replay"] / kept["EXACT"] <= 1
    assert len(stored_runs(v["study"], False)) == len(v["stored"])  # the stored runs are those of this `run`
    if v["live"] is not None:
        scores = v["live"].groupby("estimator").accuracy.max()
        assert scores["kfac"] > scores["EXACT"] + 0.05 > scores["NO EWC"] + 0.1


def test_the_stored_sweep():
    runs = stored_permuted_digits()
    table, gaps = best(runs), paired(runs)
    assert sorted(set(runs.seed)) == list(range(20))
    assert (table.seeds == 20).all()
    assert not table.edge.any()
    assert table.percent["EXACT"] == approx(table.percent["EMPIRICAL"], abs=2)
    assert abs(gaps.difference["EMPIRICAL"]) < gaps.margin["EMPIRICAL"]
    assert round(gaps.difference["kfac"]) == 18
    over_kfac = paired(runs, "kfac").loc["replay"]
    assert round(over_kfac.difference) == 4 > over_kfac.margin
    assert table.test_percent.idxmax() == "joint"

    means = curves(runs).set_index(["estimator", "lam"])
    for diagonal in ("EXACT", "EMPIRICAL"):
        assert means.old["kfac", 10] > means.old[diagonal, 10] + 15
        assert means.new["kfac", 10] > means.new[diagonal, 10] + 2
    none = table.percent["NO EWC"]
    share_of_gain = (means.percent.xs(1, level="lam") - none) / (table.percent - none)
    assert share_of_gain["kfac"] > 0.75 > 0.5 > share_of_gain[["EXACT", "EMPIRICAL"]].max()
    assert round(best(load_results("digits")).percent["EXACT"]) == 97


@pytest.fixture(scope="module")
def lesson(tmp_path_factory):
    script = runpy.run_path(ROOT / "scripts/sweep_permuted_digits.py")
    return script["lessons_code"](tmp_path_factory.mktemp("lesson"))


def kfac_penalty_of(lesson, model, x, changes):
    layers = lesson["inputs_and_gradients"](model, x)
    pairs = zip(changes, layers, strict=True)
    return sum(lesson["kfac_penalty"](change, *lesson["kfac_factors"](*layer)) for change, layer in pairs).item()


def small_network():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()


@pytest.mark.parametrize("layer", [0, 1])
def test_kfac_is_the_fisher_for_one_example_and_one_layer(lesson, layer):
    model, x = small_network(), torch.randn(1, 4).double()
    changes = [torch.randn_like(W) * (k == layer) for k, W in enumerate(lesson["weight_matrices"](model))]
    expected = 0
    for log_p in model(x).log_softmax(1)[0]:
        weight, bias = torch.autograd.grad(log_p, list(model[2 * layer].parameters()), retain_graph=True)
        dot_product = (weight * changes[layer][:, :-1]).sum() + bias @ changes[layer][:, -1]
        expected += log_p.exp().item() * dot_product.item() ** 2 / 2
    assert kfac_penalty_of(lesson, model, x, changes) == approx(expected, rel=1e-9)


def test_kfac_is_the_fisher_where_the_gradients_do_not_depend_on_the_input(lesson):
    model, x = nn.Sequential(nn.Linear(4, 3)).double(), torch.randn(9, 4).double()
    nn.init.zeros_(model[0].weight)
    change = torch.randn(3, 5).double()
    p = model[0].bias.detach().softmax(0)
    moved = x @ change[:, :-1].T + change[:, -1]  # the change of the logits
    expected = ((moved**2 @ p) - (moved @ p) ** 2).mean().item() / 2  # half its variance under p
    assert kfac_penalty_of(lesson, model, x, [change]) == approx(expected, rel=1e-9)


@pytest.mark.filterwarnings("ignore")
def test_kfac_agrees_with_nngeometry(lesson):
    from nngeometry.layercollection import LayerCollection
    from nngeometry.metrics import FIM
    from nngeometry.object import PMatKFAC, PVector

    model, x = small_network().float(), torch.randn(12, 4)
    layers = LayerCollection.from_model(model)
    theirs = FIM(model, DataLoader(TensorDataset(x), 12), PMatKFAC, "classif_logits", layer_collection=layers)
    changes = [torch.randn_like(W) for W in lesson["weight_matrices"](model)]
    flat = torch.cat([part.flatten() for change in changes for part in (change[:, :-1], change[:, -1])])
    expected = theirs.vTMv(PVector(layers, vector_repr=flat)).item() / 2
    assert kfac_penalty_of(lesson, model, x, changes) == approx(expected, rel=1e-4)


def test_a_run_whose_weights_become_nan_is_saved_as_diverged(lesson, tmp_path):
    """A λ beyond float32 makes the penalty's gradient NaN. The network would still give accuracies of about 10%."""
    out = tmp_path / "runs.csv"
    sweep(lesson["study"], seeds=1, estimators=lesson["kfac"], lambdas=1e39, out=out, progress=False)
    saved = load_results(out).set_index("estimator")
    assert saved.status.to_dict() == {"NO EWC": "ok", "kfac": "diverged"}
    assert saved.accuracy.isna()["kfac"]


def test_live_runs_pool_with_the_stored_ones(lesson, tmp_path):
    out = shutil.copy(STORED / "permuted-digits.csv", tmp_path)
    options = {"seeds": 1, "out": out, "progress": False}
    sweep(lesson["study"], lambdas=10, **options)
    sweep(lesson["study"], estimators=[lesson["replay"], lesson["joint"]], lambdas=0, **options)
    assert load_results(out).equals(stored_permuted_digits())  # nothing was trained again


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kfac", "replay", "joint"])
def test_the_stored_runs_are_those_of_the_lessons_code(lesson, name):
    stored = stored_permuted_digits().query("estimator == @name and seed == 0 and lam in (0, 10)")
    result = lesson["run"](lesson[name], stored.lam.item(), 0)
    assert sum(result["test"][-1]) / 5 == approx(stored.test_accuracy.item(), abs=0.04)  # machines round differently
