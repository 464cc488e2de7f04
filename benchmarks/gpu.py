"""One seed's sweep on a device, and what 30 would take: python benchmarks/gpu.py [DEVICE]

Each preset is timed at two small numbers of steps, and the line through them is extended to the real number.
"""

import sys
from dataclasses import replace
from functools import partial

from ewc_nb import sweep
from ewc_nb.experiments.devices import describe_device, get_device
from ewc_nb.experiments.presets import PRESETS
from timing import header, report, seconds

CASES = {"digits": (50, 200), "mnist": (50, 200), "cifar10": (5, 20)}


def time_sweep(name, device, steps, **options):
    preset = replace(PRESETS[name], steps=steps)
    return seconds(partial(sweep, preset, seeds=1, device=device, progress=False, **options))


if __name__ == "__main__":
    try:
        device = get_device(sys.argv[1] if sys.argv[1:] else "cuda")
    except ValueError as error:
        sys.exit(str(error))
    header()
    for name, (few, more) in CASES.items():
        time_sweep(name, device, 1, estimators="exact-n", lambdas=1)  # loads the data and the kernels
        short, long = (time_sweep(name, device, steps) for steps in (few, more))
        whole = short + (long - short) / (more - few) * (PRESETS[name].steps - few)
        print(f"{name} on {describe_device(device)}: about {whole:.0f} s for a seed's 71 runs")
        report("30 seeds, extrapolated", whole / 2, at_most=10 if name == "mnist" else None, unit=" min")
