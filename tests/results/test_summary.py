"""Tables and figures compare like with like, and say what was run."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from ewc_nb import Batched, load_results
from ewc_nb.course import best, by_seed, caption, curves, get_preset, paired, plot_paired, plot_sweeps, readable
from ewc_nb.lessons.plots.style import png
from ewc_nb.lessons.plots.sweep import sweep_view
from ewc_nb.results.summary import half_rise, in_means, means_of


@pytest.fixture(scope="module")
def runs():
    return load_results("digits")


def legend(fig):
    return [text.get_text() for text in fig.legends[0].texts]


def diverge(runs, where):
    return runs.assign(status=runs.status.mask(where, "diverged"), accuracy=runs.accuracy.mask(where))


def test_summaries_against_plain_arithmetic(runs):
    table = best(runs)
    top = {
        name: 100 * runs[(runs.estimator == name) & (runs.lam == lam)].sort_values("seed").accuracy.to_numpy()
        for name, lam in table.lam.items()
    }
    assert table.percent["SAMPLE"] == approx(
        100 * runs.query("estimator == 'SAMPLE'").groupby("lam").accuracy.mean().max()
    )
    assert table["sem"]["SAMPLE"] == approx(top["SAMPLE"].std(ddof=1) / np.sqrt(30))
    for reference in ("EXACT", "NO EWC"):
        gaps = top["SAMPLE"] - top[reference]
        expected = [gaps.mean(), 2.045 * gaps.std(ddof=1) / np.sqrt(30), 30]
        assert paired(runs, reference).loc["SAMPLE"].tolist() == approx(expected, rel=1e-3)
    assert half_rise(pd.DataFrame({"lam": [1, 10, 100], "percent": [80, 84, 100]}), 80) == approx(1.375)


@pytest.mark.parametrize(("spread", "shown"), [(0, ""), (1e-8, ""), (5e-6, "0.01"), (0.01, "6.35")])
def test_two_seeds_never_claim_a_certain_difference(runs, spread, shown):
    two = runs.query("seed < 2 and lam == 10 and estimator in ['EXACT', 'SAMPLE']")
    gain = (two.estimator == "SAMPLE") * (0.02 + spread * two.seed)
    row = readable(paired(two.assign(accuracy=0.7 + 0.1 * two.seed + gain))).loc["SAMPLE"]
    assert row["± 95% interval"] == shown
    assert ("no interval" in row.get("note", "")) == (shown == "")


def test_a_caption_describes_each_preset_apart(runs):
    few, mnist = runs.query("seed < 2"), load_results("mnist")
    assert caption(pd.concat([few, mnist])) == f"digits: {caption(few)} mnist: {caption(mnist)}"
    with pytest.raises(ValueError, match="mix normalised and plain"):
        caption(pd.concat([few, few.assign(normalize=True)]))


def test_an_unfinished_seed_moves_no_mean_and_is_named(runs):
    whole = runs.query("seed < 3")
    pooled = runs.query("seed < 3 or (seed == 4 and estimator == 'EXACT')")
    pd.testing.assert_frame_equal(curves(pooled), curves(whole))
    assert best(pooled).percent["EXACT"] == approx(98.05, abs=0.01)
    assert "14 runs left out" in readable(best(pooled)).note["EXACT"]
    assert "same seeds: 14 runs" in caption(pooled)
    assert "a run outside the means" in legend(plot_sweeps(pooled))


def test_whatever_is_missing_the_matched_means_have_the_same_seeds(runs):
    generator = np.random.default_rng(0)
    few = runs.query("seed < 6 and lam < 1e3")
    for share in (0.3, 0.6, 0.9, 0.97):
        some = few[generator.random(len(few)) < share]
        kept = some[in_means(some)]
        assert set(kept.estimator) == set(some.estimator)
        seeds = kept.groupby(["estimator", "lam"]).seed.agg(frozenset)
        assert (seeds.groupby("estimator").nunique() == 1).all()
        assert best(some).unmatched.any() == (seeds.nunique() > 1)


def test_a_late_estimator_moves_no_other_curve_and_every_run_shows(runs):
    mnist = get_preset("mnist")
    five = list(mnist.estimators)
    for ticked in (five, five[:1]):
        before, after = (means_of(sweep_view(mnist, False, e).runs) for e in (ticked, [*ticked, "SIGNS (b=32)"]))
        pd.testing.assert_frame_equal(after[: len(before)], before)
        assert (set(before.seeds), set(after.seeds)) == ({10}, {5, 10})
    live = load_results("digits", signs=True).query(
        "(family != 'SIGNS' and (seed < 2 or (seed < 5 and lam == 10))) or (seed == 0 and lam == 10)"
    )
    view = sweep_view(get_preset("digits"), False, live.estimator.unique()[1:], source="live", runs=live)
    assert (len(view.runs), len(view.left_out)) == (2 * 71 + 1, 15)
    assert "SIGNS (b=32) (1 seed)" in legend(plot_sweeps(live))


def test_best_never_chooses_on_the_surviving_seeds(runs):
    at = (runs.estimator == "EXACT") & (runs.lam == 1e9)
    lucky = diverge(runs.assign(accuracy=runs.accuracy.mask(at, 1.0)), at & (runs.seed > 0))
    assert best(lucky).loc["EXACT", ["lam", "seeds", "diverged"]].tolist() == [1e3, 30, 29]
    assert readable(best(lucky)).note["EXACT"] == "29 runs diverged"
    assert "runs diverged" in legend(plot_sweeps(lucky))
    hopeless = diverge(runs, (runs.estimator == "SAMPLE") & (runs.seed > 0))
    assert best(hopeless).loc["SAMPLE", ["lam", "percent"]].isna().all()
    assert paired(hopeless).seeds["SAMPLE"] == 0


def test_the_edge_of_the_grid_is_flagged(runs):
    assert not best(runs).edge.any()
    assert "edge of the grid" in readable(best(runs[runs.lam <= 10])).note["EXACT"]


def test_noise_has_no_half_rise(runs):
    few = runs.query("seed < 4 and estimator in ['NO EWC', 'EXACT'] and lam < 100")
    noise = 0.8 + (few.lam == 10) * few.seed.map({0: 0.05, 1: -0.04, 2: 0.03, 3: -0.02})
    assert np.isnan(best(few.assign(accuracy=noise)).half_rise["EXACT"])
    assert best(few.assign(accuracy=noise + 0.1 * (few.lam == 10))).half_rise["EXACT"] == approx(0.5)


def test_held_out_scores_choose_and_test_scores_are_reported(runs):
    both = runs.assign(settings="hold_out=0.2", test_accuracy=1 - runs.accuracy)
    table = best(both)
    assert table.lam.equals(best(runs).lam)
    assert table.test_percent.tolist() == approx((100 - table.percent).tolist())
    assert paired(both).difference.tolist() == approx((-paired(runs).difference).tolist())
    assert {"held-out accuracy (%)", "test accuracy (%)"} < set(readable(table))
    assert plot_sweeps(both).axes[0].get_ylabel() == "mean held-out accuracy (%)"


def test_a_table_prints_the_lambda_that_was_run():
    table = pd.DataFrame({"lam": [15, 250, 2500, 1e3, 0.03, 0, 2.5e13]})
    assert readable(table)["best λ"].tolist() == ["15", "250", "2500", "1e3", "0.03", "", "2.5e13"]


def test_names_in_any_case(runs):
    for name in ("batched", "batched(b=32)", Batched(32)):
        assert paired(runs.query("seed < 2"), name).columns.name == "test accuracy minus BATCHED (b=32)"
    assert by_seed(runs, "exact-n").equals(by_seed(runs, "EXACT (n=12)"))
    with pytest.raises(ValueError, match="Choose one of: NO EWC, EXACT"):
        paired(runs, "exat")


def test_names_stay_text_and_two_sizes_are_two_curves(runs):
    names = {"EXACT": "_mine", "SAMPLE": "a$_$b", "EMPIRICAL": "BATCHED (b=4)"}
    odd = runs.query("seed < 2").assign(preset="cost_$1_$2", estimator=runs.estimator.replace(names))
    fig, gaps = plot_sweeps(odd), plot_paired(paired(odd, "no ewc"))
    assert png(fig) != png(gaps)
    assert legend(fig) == ["_mine", "EXACT (n=12)", "a$_$b", "BATCHED (b=4)", "BATCHED (b=32)", "no EWC"]
    assert len({line.get_color() for line in fig.axes[0].lines}) == 6
    assert gaps.get_supxlabel().startswith("test accuracy minus NO EWC")
    latex = readable(best(odd)).to_latex()
    assert all(part in latex for part in (r"accuracy (\%)", r"best $\lambda$", r"\_mine", r"a\$\_\$b"))
    assert latex.isascii()
