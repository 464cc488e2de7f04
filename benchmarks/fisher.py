"""EXACT against a plain gradient pass, the loop, BackPACK and NNGeometry.

    python benchmarks/fisher.py [CASE ...] [--runs 3]

It ends with the table of docs/results.md. Inputs and weights are random, since the time does not depend on them.
"""

import argparse
import copy
import warnings
from dataclasses import dataclass
from functools import partial

import torch
from backpack import backpack, extend
from backpack.custom_module.branching import Parallel
from backpack.extensions import DiagGGNExact
from nngeometry.layercollection import LayerCollection
from nngeometry.metrics import FIM
from nngeometry.object import PMatDiag
from torch import nn
from torch.utils.data import DataLoader

from ewc_nb import fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.experiments.models import Block, make_model
from ewc_nb.experiments.presets import PRESETS
from timing import fastest, header, report, seconds


@dataclass(frozen=True)
class Case:
    network: str
    classes: int
    examples: int
    sizes: tuple[int, ...]  # the batch sizes that the peers and the gradient pass may choose from
    repeats: int  # within a run, of which the best counts
    most_passes: float | None = None  # the target


MLP_SIZES = (250, 1000, 4000, 12_000)
NETWORKS = {"MLP": ("mnist", (784,)), "ResNet": ("cifar10", (3, 32, 32))}  # the preset, and an example's shape
CASES = {
    "mlp-2": Case("MLP", 2, 12_000, MLP_SIZES, repeats=5, most_passes=1.1),
    "mlp-10": Case("MLP", 10, 12_000, MLP_SIZES, repeats=2, most_passes=3.5),
    "resnet-2": Case("ResNet", 2, 512, (8, 16, 32, 64), repeats=1, most_passes=1.1),
    "resnet-10": Case("ResNet", 10, 128, (4, 8, 16, 32), repeats=1),
}
HEADINGS = (
    "| Network | Classes | Examples | Our time | In passes "
    "| Speed-up over the loop | Speed-up over the faster library |"
)
PEERS = ("BackPACK", "NNGeometry")
AGAINST_PEERS = 1.3  # the target
LOOP_SHARE = 16  # the loop gets this fraction of the examples, and its time is multiplied up
LOOP_MOST = 200


def gradient_pass(model, x, size):
    for batch in x.split(size):
        nn.functional.cross_entropy(model(batch), torch.zeros(len(batch), dtype=torch.long)).backward()


def for_backpack(module):
    """BackPACK needs a residual connection to be a module of its own."""
    if isinstance(module, Block):
        return Parallel(module.residual, module.shortcut)
    return nn.Sequential(*map(for_backpack, module)) if isinstance(module, nn.Sequential) else module


def by_backpack(model, x, size):
    total, loss = (
        [torch.zeros_like(p) for p in model.parameters()],
        extend(nn.CrossEntropyLoss(reduction="sum")),
    )
    for batch in x.split(size):
        with backpack(DiagGGNExact()):
            loss(model(batch), torch.zeros(len(batch), dtype=torch.long)).backward()
        for f, p in zip(total, model.parameters(), strict=True):
            f += p.diag_ggn_exact
    return torch.cat([f.flatten() for f in total]) / len(x)


class Batches(DataLoader):
    """Slices, so that a peer does not pay for collating single examples."""

    def __iter__(self):
        return ((batch,) for batch in self.dataset.split(self.batch_size))


def by_nngeometry(model, x, size):
    layers = LayerCollection.from_model(model)
    return FIM(model, Batches(x, size), PMatDiag, variant="classif_logits", layer_collection=layers).get_diag()


def flat(fisher):
    return torch.cat([f.flatten() for f in fisher.values()])


def best_size(function, x, case):
    """The batch size at which the function is fastest on x, and its time there."""
    times = fastest({size: partial(function, x, size) for size in case.sizes}, repeats=2 if case.repeats > 2 else 1)
    size = min(times, key=times.get)
    return size, times[size]


def spread(values, form):
    """Such as "1.1 to 1.2", or one number if they all round to it."""
    low = format(min(values), form)
    high = format(max(values), form)
    return low if low == high else f"{low} to {high}"


def compare(name, runs):
    """Prints each run, and returns the table's row."""
    case = CASES[name]
    preset, shape = NETWORKS[case.network]
    x = torch.rand(case.examples, *shape)
    model = make_model(PRESETS[preset], 0).eval()
    model[-1] = nn.Linear(model[-1].in_features, case.classes)
    others = {
        "gradient pass": partial(gradient_pass, copy.deepcopy(model)),
        "BackPACK": partial(by_backpack, extend(for_backpack(copy.deepcopy(model)).eval())),
        "NNGeometry": partial(by_nngeometry, copy.deepcopy(model)),
    }
    few = x[: min(len(x) // LOOP_SHARE, LOOP_MOST)]
    expected = flat(loops.exact(model, few))
    for found in (flat(fisher_diagonal(model, few)), *(others[peer](few, case.sizes[0]) for peer in PEERS)):
        torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-4 * float(expected.mean()))

    best = {other: best_size(function, x[: max(case.sizes)], case) for other, function in others.items()}
    peer = min(PEERS, key=lambda peer: best[peer][1])
    print(f"{name}, {len(x):,} examples. All agree. On {max(case.sizes):,} of them:")
    print("  " + ", ".join(f"{other} {time:.2f} s in batches of {size}" for other, (size, time) in best.items()))
    functions = {"ours": partial(fisher_diagonal, model, x)}
    functions |= {other: partial(others[other], x, best[other][0]) for other in ("gradient pass", peer)}

    results = []
    for run in range(runs):
        times = fastest(functions, case.repeats)
        times["loop"] = len(x) / len(few) * seconds(partial(loops.exact, model, few))
        print(f"  run {run + 1}: " + ", ".join(f"{other} {time:.2f} s" for other, time in times.items()), flush=True)
        results.append(times)
    passes = [times["ours"] / times["gradient pass"] for times in results]
    against_loop = [times["loop"] / times["ours"] for times in results]
    against_peer = [times[peer] / times["ours"] for times in results]
    report("gradient passes, in the worst run", max(passes), at_most=case.most_passes)
    report(f"against {peer}, in the worst run", min(against_peer), at_least=AGAINST_PEERS)
    cells = [
        case.network,
        str(case.classes),
        f"{case.examples:,}",
        spread([times["ours"] for times in results], ".1f") + " s",
        spread(passes, ".2f"),
        spread(against_loop, ".0f" if min(against_loop) > 10 else ".1f") + "×",
        spread(against_peer, ".2f") + f"× ({peer})",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="how often to time each case")
    options = parser.parse_args()
    if not set(options.cases) <= CASES.keys() or options.runs < 1:
        parser.error(f"choose cases from {', '.join(CASES)}, and at least one run")
    warnings.simplefilter("ignore")  # the peers' own
    torch.manual_seed(0)
    header()
    rows = [compare(name, options.runs) for name in options.cases or CASES]
    print(HEADINGS)
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
