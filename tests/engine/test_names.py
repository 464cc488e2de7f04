from dataclasses import dataclass

import pytest

from ewc_nb import EWC, Batched, Empirical, Exact, Sample
from ewc_nb.engine.estimators import PerExample, from_name
from ewc_nb.lessons.plots.style import LOOKS
from ewc_nb.results.schema import NO_EWC, OUR_FAMILIES
from helpers import small_problem

ALL = [Exact(), Exact(7), Sample(), Sample(1), Empirical(3), Batched(), Batched(4, "sum"), Batched(2, "sum", False)]


@pytest.mark.parametrize("estimator", ALL, ids=str)
def test_a_name_leads_back_to_its_estimator(estimator):
    assert from_name(str(estimator)) == from_name(str(estimator).lower().replace(" ", "")) == estimator


@pytest.mark.parametrize("text", ["", "exactt", "exact(b=3)", "exact(n=3,sum)", "batched(b=3,max)", "batched()"])
def test_other_names_lead_nowhere(text):
    assert from_name(text) is None


def test_every_family_has_a_look_of_its_own():
    assert set(OUR_FAMILIES) - {NO_EWC} <= set(LOOKS)
    assert all(len(set(parts)) == len(LOOKS) for parts in zip(*LOOKS.values(), strict=True))


def test_an_unknown_kind_is_an_error():
    @dataclass(frozen=True)
    class Silent(PerExample):
        family = "SILENT"

    with pytest.raises(TypeError, match="labels"):
        Silent()
    ewc = EWC(small_problem()[0], 1.0)
    with pytest.raises(ValueError, match="SILENT, is unknown"):
        ewc.load_state_dict(ewc.state_dict() | {"estimator": {"family": "SILENT"}})
