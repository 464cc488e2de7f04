"""What the prose of 11_further_exercises.ipynb says."""

import torch
from pytest import approx

from ewc_nb.course import curves


def live_claims(v):
    assert len(v["labels"]) == 256
    classes = v["first_task"].classes
    logits = v["fitted_network"](v["images"])[:, classes]
    assert torch.equal(logits.argmax(1) == 1, v["labels"] == classes[1])
    assert (v["one_flipped"] != v["labels"]).sum() == 1
    correct, one_wrong = (
        [empirical / exact for exact, empirical in zip(*traces.values(), strict=True)]
        for traces in v["panels"].values()
    )
    assert [correct[0], one_wrong[0]] == approx([1, 1], abs=0.3)
    assert correct == sorted(correct, reverse=True)
    assert correct[-1] < 0.01
    assert one_wrong[-1] > 1

    percent = curves(v["permuted_runs"]).set_index(["estimator", "lam"]).percent.sort_index()
    gains = percent["EXACT"] - percent["NO EWC", 0]
    assert gains.idxmax() == 10
    assert gains[1000] < gains.max() / 2
