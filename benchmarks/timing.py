"""Timing for the benchmarks, which report ratios from one run on one machine."""

import time

import torch


def seconds(function, clock=time.perf_counter):
    start = clock()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return clock() - start


def fastest(functions, repeats=3, clock=time.perf_counter):
    """Each function's best time. They take turns, so that a slow spell of the machine hits all alike."""
    rounds = [{name: seconds(function, clock) for name, function in functions.items()} for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in functions}


def report(what, ratio, at_least=None, at_most=None, unit="×"):
    line = f"  {what}: {ratio:.2f}{unit}"
    if at_least or at_most:
        met = ratio >= at_least if at_least else ratio <= at_most
        line += f" (target: at {'least' if at_least else 'most'} {at_least or at_most}, {'met' if met else 'MISSED'})"
    print(line, flush=True)


def header():
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads", flush=True)
