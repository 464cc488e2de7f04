"""What the prose of 10_language_models.ipynb says."""

import re

import numpy as np
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode

from ewc_nb.course import Exact, Sample, compare_layers, fisher_diagonal, loops, stored_language, trace

BATCHED = "BATCHED (b=64)"
FACTOR = 8 * 31**2  # b T² of the runs on distilgpt2


def live_claims(v):
    the_slider_trades_one_text_against_the_other(v["passages"])
    assert len(v["CHARACTERS"]) == 96
    assert len(v["train_data"]["English"][1]) / len(v["train_data"]["Python"][1]) == approx(2, abs=0.4)

    assert 0.2 < v["p_true"].median() < 0.5
    assert (v["p_true"] > 0.99).float().mean() < 0.02
    exact = v["fishers"]["EXACT"]
    for name, fisher in v["fishers"].items():
        ratio = trace(exact) / trace(fisher)
        assert ratio == approx(64 if name == BATCHED else 1, rel=0.25), name
        assert compare_layers(exact, fisher).trace_ratio.tolist() == approx([ratio] * 5, rel=0.25), name
        assert difference_in_shape(exact, fisher) < 0.2, name
    noise = max(difference_in_shape(exact, v["fishers"][name]) for name in ("SAMPLE", "SIGNS (b=64)"))
    assert max(difference_in_shape(exact, v["fishers"][name]) for name in ("EMPIRICAL", BATCHED)) < 1.6 * noise

    before, memorised, others = v["control"].values()
    assert before["real error rate"] == approx(before["expected error rate"], abs=0.1)
    assert before["EMPIRICAL / EXACT"] == approx(1, abs=0.3)
    assert memorised["real error rate"] == 0 < memorised["expected error rate"] < 0.01
    assert memorised["EMPIRICAL / EXACT"] < 0.01
    assert others["real error rate"] > 2 * others["expected error rate"]
    assert others["EMPIRICAL / EXACT"] > 2

    model, examples = v["english_model"], v["examples"]
    one_context = examples[0][:1]
    assert operations(loops.exact, model, one_context) > 40 * operations(loops.sample, model, one_context)
    sample = operations(fisher_diagonal, model, examples, Sample())
    assert 5 * sample < operations(fisher_diagonal, model, examples, Exact()) < 40 * sample
    assert operations(fisher_diagonal, v["frozen_embedding"], examples, Exact()) < 3 * sample

    for (b, T), factor in v["factors"].items():
        assert factor == approx(b * T**2, rel=0.2), (b, T)


def the_slider_trades_one_text_against_the_other(widget):
    """Its description has the four losses of the figure. The rehearsal has drawn these frames already."""
    losses = []
    for lam in (1000, 10, 0):
        widget.controls["lam"].value = lam
        losses.append([float(number) for number in re.findall(r"test loss (\d+\.\d+)", widget.alt)])
    english_before, python_before, english, python = np.array(losses).T
    assert english[2] > english_before[2] + 0.4
    assert python[2] < python_before[2] - 2
    assert (np.diff(english) > 0.1).all()
    assert (np.diff(python) < -0.3).all()
    assert english[0] == approx(english_before[0], abs=0.05)


def difference_in_shape(a, b):
    return sum((a[name] / trace(a) - b[name] / trace(b)).abs().sum().item() for name in a) / 2


def operations(function, *arguments):
    """The arithmetic stands in for the seconds, which a test cannot rely on."""
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


def test_the_six_estimators_give_nearly_one_trade_off():
    runs = stored_language("characters")
    assert runs.groupby("seed").size().to_dict() == dict.fromkeys(range(10), 2 + 6 * 5)
    means = runs.groupby(["estimator", "lam"])[["English", "Python"]].mean()
    exact = means.loc["EXACT"]
    for name in runs[runs.lam > 0].estimator.unique():
        curve = means.loc[name]
        assert curve.English.is_monotonic_decreasing, name
        assert (curve.Python.diff().dropna() > -0.005).all(), name
        within = curve[curve.Python > exact.Python.min()]
        on_exacts_curve = np.interp(within.Python, exact.Python, exact.English)
        assert within.English.tolist() == approx(on_exacts_curve, abs=0.06), name
        assert (2 * curve.English + curve.Python).idxmin() in ((100, 1000) if name == BATCHED else (1, 10)), name
    for name in ("SAMPLE", "EMPIRICAL"):
        assert means.English[name, 1000] > exact.English[1000] + 0.02

    batched = means.English[BATCHED]
    assert batched[1] == approx(means.English["NO EWC", 0], abs=0.02)
    assert exact.English[10] < batched[100] < exact.English[1]
    assert exact.English[100] < batched[1000] < exact.English[10]


def test_on_distilgpt2_the_formula_holds_for_drawn_labels_and_roughly_for_true_ones():
    traces = stored_language("distilgpt2-traces")
    layers = traces.groupby(traces.parameter.str.extract(r"transformer\.(h\.\d|\w+)")[0]).sum(numeric_only=True)
    assert len(layers) == 9
    assert (layers.SIGNS / layers["drawn labels"]).tolist() == approx([FACTOR] * 9, rel=0.3)
    factors = layers.SIGNS / layers["usual code"]
    assert 1000 < factors.min() < factors.max() / 2
    assert factors.max() < FACTOR


def test_on_distilgpt2_the_usual_code_needs_the_larger_lambda():
    runs = stored_language("distilgpt2-losses")
    before, no_ewc = runs.iloc[0], runs.iloc[1]
    runs = runs.iloc[2:].set_index(["estimator", "lam"])
    prevented = (no_ewc.English - runs.English) / (no_ewc.English - before.English)
    assert prevented["SIGNS", 100] > 0.5
    assert prevented["usual code", 100] < 0.15
    for lam in (10, 100, 1000):
        assert prevented["usual code", lam * FACTOR] == approx(prevented["SIGNS", lam], abs=0.1)
    assert (runs.Python - no_ewc.Python).max() < 0.1 * (before.Python - no_ewc.Python)
