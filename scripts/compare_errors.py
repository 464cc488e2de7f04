"""Print how far each estimator is from EXACT, early and late in training: python scripts/compare_errors.py

The network of `digits` learns all ten digits at once. Each number is the median over the seeds.
"""

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ewc_nb.course import Batched, Empirical, Exact, Sample, Signs, fisher_diagonal, setup
from ewc_nb.engine.estimators import Estimator

SEEDS = 10
STEPS = 10, 200


def as_vector(network: nn.Module, data: tuple[Tensor, Tensor], estimator: Estimator, seed: int) -> Tensor:
    fisher = fisher_diagonal(network, data, estimator, seed=seed)
    return torch.cat([values.flatten() for values in fisher.values()])


def errors(network: nn.Module, data: tuple[Tensor, Tensor], seed: int) -> list[dict[str, str | float]]:
    exact = as_vector(network, data, Exact(), seed)
    rows: list[dict[str, str | float]] = []
    for estimator in (Exact(n=len(data[0]) // 9), Sample(), Empirical(), Batched(32), Signs(32), Signs(8)):
        estimate = as_vector(network, data, estimator, seed)
        total = (estimate - exact).abs().sum() / exact.sum()
        shape = (estimate / estimate.sum() - exact / exact.sum()).abs().sum() / 2
        rows.append({"estimator": str(estimator), "total error": total.item(), "error in shape": shape.item()})
    return rows


if __name__ == "__main__":
    found = []
    for seed in range(SEEDS):
        network, tasks = setup("digits", seed, "cpu")
        x, y = tasks[0].data.train
        optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
        for step in range(1, max(STEPS) + 1):
            optimizer.zero_grad()
            cross_entropy(network(x), y).backward()
            optimizer.step()
            if step in STEPS:
                found += [row | {"steps": step} for row in errors(network, (x, y), seed)]
    print(pd.DataFrame(found).groupby(["steps", "estimator"], sort=False).median().round(2))
