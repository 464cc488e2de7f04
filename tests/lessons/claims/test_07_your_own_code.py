"""What the prose of 07_your_own_code.ipynb says."""

from ewc_nb.course import audit, curves

EXPERIMENTS = ["change nothing", "swap the two labels", "change the batch size", "compare with EXACT"]
REACTS_TO = {
    "a": ["compare with EXACT"],
    "b": EXPERIMENTS[1:],
    "c": EXPERIMENTS,
    "d": ["swap the two labels", "compare with EXACT"],
}


def gain_by_lambda(runs, estimator):
    """In points over no EWC."""
    percent = curves(runs).set_index(["estimator", "lam"]).percent
    return percent[estimator] - percent["NO EWC", 0]


def live_claims(v):
    for name, differences in v["differences"].items():
        # The squares are labelled in whole percent, so each must either be zero or show.
        assert [experiment for experiment, value in differences.items() if value > 0.01] == REACTS_TO[name]
        assert [experiment for experiment, value in differences.items() if value > 1e-6] == REACTS_TO[name]
    report = audit(v["compute_fisher"])
    assert "BATCHED" in str(report)
    assert "train mode" in str(report)
    assert 100 < v["conversion"].lam < 10_000  # near EXACT's best

    gains = gain_by_lambda(v["my_runs"], "EXACT")
    assert gains[1] < 4 < gains[100] - 4
    assert sum(v["my_accuracies"][-1]) / 5 > 0.97

    assert v["last_two"] > 0.85
    so_far, own = (row for _, row in v["class_incremental"].iterrows())
    assert so_far.between(0.13, 0.27).all()
    assert (own > so_far + 0.1).all()
    assert own.max() < 0.6
