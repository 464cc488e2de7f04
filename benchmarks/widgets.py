"""The time that a move takes in the kernel, the first time that it is made: python benchmarks/widgets.py"""

from functools import partial
from statistics import median

from ewc_nb.experiments.snapshots import take_snapshots
from ewc_nb.widgets import SweepWidget, parameter_explorer
from timing import header, report, seconds


def milliseconds(control, indices):
    return [1000 * seconds(partial(setattr, control, "index", i)) for i in indices]


if __name__ == "__main__":
    header()
    times = milliseconds(SweepWidget("digits").controls["lam"], range(14))
    report("the λ slider, median", median(times), unit=" ms")
    report("the λ slider, slowest", max(times), at_most=100, unit=" ms")
    controls = parameter_explorer(take_snapshots()).controls
    for view in controls["view"].options:
        controls["step"].index, controls["view"].value = 3, view
        report(f"the explorer, {view}", median(milliseconds(controls["step"], range(3))), unit=" ms")
