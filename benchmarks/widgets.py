"""The time that a move takes in the kernel: python benchmarks/widgets.py (Linux)"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median

import torch

from ewc_nb.course import (
    EWC,
    FisherExplorer,
    ForgettingWall,
    SweepWidget,
    get_preset,
    parameter_explorer,
    setup,
    take_snapshots,
    train_run,
)
from timing import header, report, seconds


def milliseconds(panel, control, indices, clock=time.perf_counter):
    def move(index):
        panel.controls[control].index = index
        panel.wait()

    return [1000 * seconds(partial(move, index), clock) for index in indices]


def plain_run():
    model, tasks = setup("digits", 0, "cpu")
    train_run(model, tasks, get_preset("digits"), 0, EWC(model, 1e3))


def wall():
    panel, places = ForgettingWall(device="cpu"), range(10, 45, 5)
    torch.set_flush_denormal(True)  # as the wall's workers do, or the plain loop would be slow for that reason alone
    plain = 1000 * min(seconds(plain_run) for _ in range(3))
    torch.set_flush_denormal(False)
    new = median(milliseconds(panel, "lam", [place + 1 for place in places]))
    print(f"the wall: a new λ {new:.0f} ms, one plain train_run {plain:.0f} ms")
    report("a new λ, of a plain run", new / plain, at_most=0.6)
    report("a λ seen before", median(milliseconds(panel, "lam", [p + 1 for p in places])), at_most=100, unit=" ms")
    report("another task", median(milliseconds(panel, "task", range(4))), unit=" ms")


def large_model():
    """FisherExplorer on three random Fishers of distilgpt2's shapes, in a process whose peak memory is its own."""
    shapes = {"embedding.weight": (50257, 768), "positions.weight": (1024, 768)}
    for block in range(6):
        for name, shape in {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}.items():
            shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[1:]}
    fishers = {label: {name: torch.rand(shape).square_() for name, shape in shapes.items()} for label in "abc"}
    count = sum(tensor.numel() for tensor in fishers["a"].values())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    opened = []
    opening = seconds(lambda: opened.append(FisherExplorer(fishers)), time.process_time)
    (explorer,) = opened
    print(f"FisherExplorer on {count / 1e6:.0f} million parameters, in processor time: it opens in {opening:.1f} s")
    pairs = milliseconds(explorer, "b", [2, 0], time.process_time)
    report("another pair of Fishers", max(pairs), at_most=1000, unit=" ms")
    largest, *others = milliseconds(explorer, "layer", range(1, 9), time.process_time)
    report("the embedding, 39 million", largest, at_most=1000, unit=" ms")
    report("another tensor, slowest", max(others), at_most=1000, unit=" ms")
    further = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    report("further memory, of one Fisher", further / (4 * count), at_most=1)


if __name__ == "__main__":
    header()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(large_model).result()
    wall()
    times = milliseconds(SweepWidget("digits", out=None), "lam", range(14))
    report("the λ slider, median", median(times), unit=" ms")
    report("the λ slider, slowest", max(times), at_most=100, unit=" ms")
    explorer = parameter_explorer(take_snapshots())
    for view in explorer.controls["view"].options:
        explorer.controls["step"].index, explorer.controls["view"].value = 3, view
        report(f"the explorer, {view}", median(milliseconds(explorer, "step", range(3))), unit=" ms")
