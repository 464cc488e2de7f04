"""EXACT against a plain gradient pass, the loop, BackPACK, NNGeometry and SIGNS.

    OMP_NUM_THREADS=1 python benchmarks/fisher.py [CASE ...] [--runs 3]

It ends with the table of docs/results.md. Inputs and weights are random, since the time does not depend on them.
"""

import argparse
import copy
import time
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

from ewc_nb import Signs, fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.experiments.models import Block, make_model
from ewc_nb.experiments.presets import PRESETS
from timing import fastest, header, report, seconds


@dataclass(frozen=True)
class Case:
    network: str
    classes: int
    examples: int
    peer_sizes: tuple[int, ...]  # the batch sizes that the libraries may choose from
    peer_examples: int  # they get only so many, and their time is multiplied up
    repeats: int = 1  # within a run, of which the best counts
    most_passes: float | None = None  # the target


CASES = {
    "mlp-2": Case("MLP", 2, 12_000, (250, 1000, 4000, 12_000), 12_000, repeats=3, most_passes=1.1),
    "mlp-10": Case("MLP", 10, 12_000, (250, 1000, 4000), 4000, repeats=2, most_passes=3.5),
    "mlp-100": Case("MLP", 100, 2000, (50, 250, 500), 500),
    "resnet-2": Case("ResNet", 2, 256, (16, 32, 64), 128, most_passes=1.1),
    "resnet-10": Case("ResNet", 10, 48, (8, 16), 16),
    "resnet-100": Case("ResNet", 100, 8, (8,), 8),
    "linear-10-few": Case("Linear", 10, 2000, (250, 1000), 2000, repeats=5),
    "linear-10": Case("Linear", 10, 50_000, (250, 1000, 4000), 12_000, repeats=5, most_passes=1.5),
    "linear-100": Case("Linear", 100, 50_000, (50, 250, 500), 500, repeats=3, most_passes=1.5),
    "linear-1000": Case("Linear", 1000, 20_000, (8, 32), 8, repeats=2, most_passes=1.5),
    "hidden-10": Case("One hidden layer", 10, 50_000, (250, 1000, 4000), 4000, repeats=2, most_passes=1.5),
    "hidden-100": Case("One hidden layer", 100, 50_000, (50, 250, 500), 500, repeats=2, most_passes=1.5),
    "hidden-1000": Case("One hidden layer", 1000, 20_000, (8, 32), 8, repeats=2, most_passes=1.5),
    "frozen-1000": Case("Linear, on a frozen ResNet", 1000, 256, (8, 32), 8, most_passes=1.5),
}
HEADINGS = (
    "| Network | Classes | Examples | Our time | In passes "
    "| Speed-up over the loop | Speed-up over the faster library | SIGNS (b=32), in passes |"
)
AGAINST_PEERS = 1.3  # the target
PASS_SIZES = {2: (250, 1000, 4000), 4: (8, 16, 32, 64)}  # the gradient pass's batch sizes, by the axes of x
SIGNS_EXAMPLES = 4000  # its time too is multiplied up
FEATURES, HIDDEN = 512, 256
# One thread's CPU time is less disturbed by other programs. Several threads' times would add up.
CLOCK = time.process_time if torch.get_num_threads() == 1 else time.perf_counter


def network(case):
    """The frozen backbone, which may be empty, the trainable layers, and the inputs."""
    if case.network == "Linear":
        layers, shape = [nn.Linear(FEATURES, 1)], (FEATURES,)
    elif case.network == "One hidden layer":
        layers, shape = [nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)], (FEATURES,)
    elif case.network == "MLP":
        layers, shape = list(make_model(PRESETS["mnist"], 0)), (784,)
    else:
        layers, shape = list(make_model(PRESETS["cifar10"], 0)), (3, 32, 32)
    layers[-1] = nn.Linear(layers[-1].in_features, case.classes)
    frozen = len(layers) - 1 if "frozen" in case.network else 0
    backbone = nn.Sequential(*layers[:frozen]).requires_grad_(False)
    return backbone.eval(), nn.Sequential(*layers[frozen:]).eval(), torch.rand(case.examples, *shape)


def gradient_pass(model, x, size):
    for batch in x.split(size):
        nn.functional.cross_entropy(model(batch), torch.zeros(len(batch), dtype=torch.long)).backward()


def for_backpack(module):
    """BackPACK needs a residual connection to be a module of its own."""
    if isinstance(module, Block):
        return Parallel(module.residual, module.shortcut)
    return nn.Sequential(*map(for_backpack, module)) if isinstance(module, nn.Sequential) else module


def by_backpack(backbone, model, x, size):
    total, loss = (
        [torch.zeros_like(p) for p in model.parameters()],
        extend(nn.CrossEntropyLoss(reduction="sum")),
    )
    for batch in x.split(size):
        with backpack(DiagGGNExact()):
            loss(model(backbone(batch)), torch.zeros(len(batch), dtype=torch.long)).backward()
        for f, p in zip(total, model.parameters(), strict=True):
            f += p.diag_ggn_exact
    return torch.cat([f.flatten() for f in total]) / len(x)


class Batches(DataLoader):
    """Slices, so that a peer does not pay for collating single examples."""

    def __iter__(self):
        return ((batch,) for batch in self.dataset.split(self.batch_size))


def by_nngeometry(backbone, model, x, size):
    x = torch.cat([backbone(batch) for batch in x.split(size)]) if len(backbone) else x
    layers = LayerCollection.from_model(model)
    return FIM(model, Batches(x, size), PMatDiag, variant="classif_logits", layer_collection=layers).get_diag()


def flat(fisher):
    return torch.cat([f.flatten() for f in fisher.values()])


def best_size(function, x, sizes, repeats):
    """The batch size at which the function is fastest, and its time there."""
    times = fastest({size: partial(function, x[: max(sizes)], size) for size in sizes}, repeats, CLOCK)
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
    backbone, trained, x = network(case)
    model = nn.Sequential(backbone, trained)
    peers = {
        "BackPACK": partial(by_backpack, backbone, extend(for_backpack(copy.deepcopy(trained)).eval())),
        "NNGeometry": partial(by_nngeometry, backbone, copy.deepcopy(trained)),
    }
    few = x[: max(1, min(len(x) // 16, 400) // case.classes)]
    looped = {}
    loop = len(x) / len(few) * seconds(lambda: looped.update(loops.exact(model, few)), CLOCK)
    expected = flat(looped)
    for found in (flat(fisher_diagonal(model, few)), *(peer(few, len(few)) for peer in peers.values())):
        torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-4 * float(expected.mean()))
    some = x[:SIGNS_EXAMPLES]
    signs = len(x) / len(some) * seconds(partial(fisher_diagonal, model, some, Signs()), CLOCK)

    tries = 2 if case.repeats > 3 else 1
    plain = partial(gradient_pass, copy.deepcopy(model))
    pass_size, _ = best_size(plain, x, PASS_SIZES[x.ndim], 2)
    best = {peer: best_size(function, x, case.peer_sizes, tries) for peer, function in peers.items()}
    peer = min(best, key=lambda peer: best[peer][1])
    print(f"{name}, {len(x):,} examples. All agree. On {max(case.peer_sizes):,} of them:")
    print("  " + ", ".join(f"{other} {took:.2f} s in batches of {size}" for other, (size, took) in best.items()))
    peer_examples = max(case.peer_examples, best[peer][0])
    functions = {
        "ours": partial(fisher_diagonal, model, x),
        "gradient pass": partial(plain, x, pass_size),
        peer: partial(peers[peer], x[:peer_examples], best[peer][0]),
    }

    results = []
    for run in range(runs):
        times = fastest(functions, case.repeats, CLOCK)
        times[peer] *= len(x) / peer_examples
        print(f"  run {run + 1}: " + ", ".join(f"{other} {took:.3f} s" for other, took in times.items()), flush=True)
        results.append(times)
    passes = [times["ours"] / times["gradient pass"] for times in results]
    against_loop = [loop / times["ours"] for times in results]
    against_peer = [times[peer] / times["ours"] for times in results]
    report("gradient passes, in the worst run", max(passes), at_most=case.most_passes)
    report(f"against {peer}, in the worst run", min(against_peer), at_least=AGAINST_PEERS)
    cells = [
        case.network,
        f"{case.classes:,}",
        f"{case.examples:,}",
        spread([times["ours"] for times in results], ".2g") + " s",
        spread(passes, ".2f"),
        spread(against_loop, ",.0f" if min(against_loop) > 10 else ".1f") + "×",
        spread(against_peer, ",.0f" if min(against_peer) > 10 else ".2f") + f"× ({peer})",
        f"{signs / min(times['gradient pass'] for times in results):.1f}",
    ]
    row = f"| {' | '.join(cells)} |"
    print(row, flush=True)
    return row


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
    print("|---" * 8 + "|", *rows, sep="\n")
