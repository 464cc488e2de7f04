"""Files that the releases really wrote open whole, and sweeps resume into them."""

import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx
from torch import nn

from ewc_nb import load_results, save_results
from ewc_nb.course import SweepWidget
from ewc_nb.sweeps import schedule

SAMPLES = Path(__file__).with_name("samples")
write = runpy.run_path(SAMPLES / "write.py")


def copy_of(version):
    return Path(shutil.copy(SAMPLES / f"format-{version}.csv", "runs.csv"))


def measured(runs):
    return runs.filter(regex="^(preset|estimator|lam|seed|status|accuracy|learned|trace|seconds)")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_cell_is_read(version):
    expected = pd.read_csv(copy_of(version))
    found = load_results("runs.csv")[expected.columns]
    for column in expected:
        assert found[column].astype(object).fillna("").tolist() == approx(
            expected[column].astype(object).fillna("").tolist()
        )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_preset_and_a_function_resume_without_training(version, monkeypatch):
    out = copy_of(version)
    before = load_results(out)
    monkeypatch.setattr(schedule, "later_tasks", None)  # so that training would raise
    pd.testing.assert_frame_equal(measured(write["sweep_presets"](out, ["exact", "batched"])), measured(before[:5]))
    with pytest.raises(ValueError, match=r"runs\.csv holds digits runs of my_fisher that an earlier.*assume_unchanged"):
        write["sweep_presets"](out)
    for word in (True, False):
        found = write["sweep_presets"](out, assume_unchanged=word)
        pd.testing.assert_frame_equal(measured(found), measured(before[:7]))
    pd.testing.assert_frame_equal(measured(load_results(out)), measured(before))


def test_after_one_resume_an_edit_to_the_function_is_noticed():
    def my_fisher(model, loader):
        return {name: p.detach().abs() for name, p in model.named_parameters()}

    out = copy_of(1)
    old = write["sweep_presets"](out, assume_unchanged=True).query("estimator == 'my_fisher'")
    assert write["sweep_presets"](out, [my_fisher]).trace_1[1] > 2 * old.trace_1.iloc[0]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("version", [2, 3])
def test_an_experiment_resumes_and_grows_without_variants(version):
    out = copy_of(version)
    before = load_results(out).query("preset == 'Mine'").reset_index(drop=True)
    with pytest.raises(ValueError, match="earlier release"):
        write["sweep_experiment"](out)
    runs = write["sweep_experiment"](out, seeds=2, assume_unchanged=True)
    pd.testing.assert_frame_equal(measured(runs[:3]), measured(before).dropna(axis=1, how="all"))
    pooled = load_results(out).query("preset == 'Mine'")
    assert pooled.estimator.tolist() == ["NO EWC", "EXACT", "my_fisher"] * 2
    with pytest.raises(ValueError, match="`model`"):
        write["sweep_experiment"](out, lambda: nn.Sequential(write["model"](), nn.Tanh()))


def test_class_incremental_runs_that_were_scored_otherwise_are_not_resumed():
    with pytest.raises(ValueError, match=r"class-incremental.*new file"):
        write["sweep_growing"](copy_of(2), assume_unchanged=True)


def test_a_loop_resumes_from_a_file_that_a_kill_has_cut_short():
    out = copy_of(3)
    before = load_results(out)
    out.write_text(out.read_text() + "3,Loop,EXACT,EXA")
    assert write["sweep_loop"](out, assume_unchanged=True).seconds.tolist() == before.seconds[-2:].tolist()
    pd.testing.assert_frame_equal(measured(load_results(out)), measured(before))


@pytest.mark.filterwarnings("error::UserWarning")
def test_format_3_pools_across_machines_that_round_otherwise():
    runs = load_results(copy_of(3)).query("preset == 'Mine'")
    rounded = runs.settings.str.replace(r"/(-?\d+)", lambda number: f"/{int(number[1]) + 3}", regex=True)
    save_results(runs.assign(seed=1, settings=rounded), "other.csv")
    assert load_results(".").query("preset == 'Mine'").seed.tolist() == [1] * 3 + [0] * 3


def test_cifar10_runs_on_pixels_from_0_to_1_stay_apart():
    old = load_results("cifar10-small")[:2].assign(
        preset="cifar10", settings="resnet18-20 steps=2000 batch=256 lr=0.001"
    )
    save_results(old, "live-runs.csv")
    assert SweepWidget("cifar10").live.empty
    save_results(old.assign(settings=old.settings + " standardised"), "live-runs.csv")
    assert len(SweepWidget("cifar10").live) == 2
    with pytest.warns(UserWarning, match="kept apart"):
        assert load_results("live-runs.csv").preset.nunique() == 2
