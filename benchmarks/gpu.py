"""The time of one seed's sweep of each preset on a device: python benchmarks/gpu.py [DEVICE]

A preset that would take over a minute is cut off there, and the rest is extrapolated from its pace, and marked so.
"""

import sys
import time
from concurrent.futures import CancelledError

from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.devices import describe_device, get_device
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.sweeps.choosing import choose_runs
from ewc_nb.sweeps.runs import Listener, count_steps
from ewc_nb.sweeps.threads import train_locally
from timing import header

LIMIT = 60  # seconds for each preset


def time_a_seed(preset, device):
    data, runs = load_data(preset).to(device), choose_runs(preset, 1, None, None, False)
    start, steps, shared_until = time.perf_counter(), 0, None

    def begin(seconds):
        nonlocal start
        start = time.perf_counter()  # the data is loaded, and the kernels are warm

    def count(more):
        nonlocal steps, shared_until
        steps += more
        if steps >= preset.steps and shared_until is None:
            shared_until = time.perf_counter()
        if steps and time.perf_counter() - start > LIMIT:
            raise CancelledError

    try:
        train_locally(preset, data, runs, Listener(lambda rows: None, count, begin))
    except CancelledError:
        # The first task trains one network, so its pace is left out once the stacks have begun.
        since, before = (shared_until, preset.steps) if steps > preset.steps else (start, 0)
        rest = (time.perf_counter() - since) / (steps - before) * (count_steps(preset, data.sizes, runs) - steps)
        return len(runs), LIMIT + rest, f"extrapolated from the first {LIMIT} s"
    return len(runs), time.perf_counter() - start, "measured"


if __name__ == "__main__":
    try:
        device = get_device(sys.argv[1] if sys.argv[1:] else "cuda")
    except ValueError as error:
        sys.exit(str(error))
    header()
    for name, preset in PRESETS.items():
        try:
            runs, seconds, how = time_a_seed(preset, device)
        except Exception as error:  # the other presets are still worth timing
            print(f"{name}: not timed. {error!r}")
            continue
        print(f"{name} on {describe_device(device)}: {seconds:,.1f} s for a seed's {runs} runs ({how}), ", end="")
        print(f"so {seconds / 2:,.1f} min for 30 seeds", flush=True)
