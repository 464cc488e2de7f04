"""What the prose of 01_forgetting.ipynb says."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from ewc_nb.lessons.exercises.scenarios import final_accuracy


def live_claims(v):
    the_network_forgets_because_of_the_order(v)
    only_a_penalty_on_the_right_weight_keeps_both_toy_tasks(v)
    ewc_fails_when_the_task_is_not_told(v["scenarios"])


def the_network_forgets_because_of_the_order(v):
    matrix = v["matrix"]
    network, _ = v["setup"](v["preset"])
    assert [type(layer).__name__ for layer in network] == ["Linear", "ReLU", "Linear", "ReLU", "Linear"]
    assert v["in_turn"] == (100 * matrix[-1]).round().tolist()  # the visible loop gives the table at the top
    assert matrix.diag().min() > 0.9
    assert (matrix.diag() - matrix[-1]).max() > 0.1
    assert min(v["jointly"]) > 95  # on the same mini-batches, from the same weights


def only_a_penalty_on_the_right_weight_keeps_both_toy_tasks(v):
    def losses(theta):
        return torch.stack([binary_cross_entropy_with_logits(x @ theta, y) for x, y in v["toy"].values()])

    free, equal, first_only = (path[-1] for path in v["paths"].values())
    anchor = v["theta_star"]
    x_1, x_2 = v["toy"]["B"][0].T
    assert (x_2 - 0.7 * x_1).std() < 0.1 * x_2.std()
    assert losses(anchor)[0] + 0.03 < losses(equal)[0] < losses(free)[0]  # between the two valleys
    assert losses(free)[1] + 0.03 < losses(equal)[1] < losses(anchor)[1]
    assert (losses(first_only) < losses(equal)).all()
    for strength in (0.03, 1.0):  # nor does another common strength do as well
        assert losses(first_only).sum() < losses(v["train_toy"]("B", anchor, [strength, strength])[-1]).sum()


def ewc_fails_when_the_task_is_not_told(scenarios):
    told, not_told = scenarios["task-incremental"], scenarios["class-incremental"]
    assert min(told["EWC"], told["replay"]) > max(0.95, told["no protection"] + 0.03)
    assert max(not_told["EWC"], not_told["no protection"]) < 0.25
    assert not_told["replay"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("lam", [10, 1e6])
def test_no_other_lambda_repairs_the_class_incremental_run(lam):
    assert final_accuracy(told=False, lam=lam, stored=0, seed=0, device="cpu") < 0.25
