"""What the prose of 02_fisher_definition.ipynb says."""

import math

import torch
from pytest import approx

from ewc_nb import fisher_diagonal


def live_claims(v):
    the_fisher_is_the_curvature_of_the_divergence(v)
    the_diagonal_misses_how_weights_act_together(v)


def the_fisher_is_the_curvature_of_the_divergence(v):
    fisher, chosen = v["fisher"], v["chosen"]
    assert len(v["inputs"]) == 256
    assert fisher["weight A"] > 100 * fisher["weight B"]  # so B looks flat
    assert v["activity"][chosen["weight B"]] < 0.02 * v["activity"][chosen["weight A"]]
    from_package = fisher_diagonal(v["model"], v["inputs"])["4.weight"]
    for name, i in chosen.items():
        assert fisher[name] == approx(from_package[0, i].item())
        assert v["mean_kl"](i, 0.01) == approx(fisher[name] * 0.01**2 / 2, rel=0.02)
        assert v["measured"][name].tolist() == approx((fisher[name] * v["deltas"] ** 2 / 2).tolist(), rel=0.3)
    parabola = fisher["weight A"] * v["deltas"] ** 2 / 2
    errors = (v["measured"]["weight A"] / parabola - 1).abs()
    assert min(errors[0], errors[-1]) > max(0.02, 5 * errors[10])  # the points leave the line at both ends


def the_diagonal_misses_how_weights_act_together(v):
    matrix = v["fisher_matrix"]
    curvatures, directions = torch.linalg.eigh(matrix)
    cancelling, adding = (directions * (2 * 0.002 / curvatures).sqrt()).T  # the ends of the ellipse's two axes
    assert cancelling.prod() < 0 < adding.prod()
    for delta in (cancelling, adding):
        assert v["toy_kl"](v["theta_star"] + delta).item() == approx(0.002, rel=0.25)
    assert (matrix.diag() * cancelling**2).sum() / 2 > 3 * 0.002
    assert (matrix.diag() * adding**2).sum() / 2 < 0.7 * 0.002


def test_the_example_of_a_divergence():
    assert round(0.9 * math.log(0.9 / 0.8) + 0.1 * math.log(0.1 / 0.2), 3) == 0.037
