import numpy as np
import pandas as pd

from ewc_nb.course import plot_passages, plot_trade_off


def test_each_character_of_a_wrapped_passage_keeps_its_own_shade():
    text = "ab\n" + "c" * 20 + " " + "d" * 20
    ax = plot_passages({"row": {"panel": (text, np.arange(len(text)))}}).axes[0]
    lines = [line.compressed().tolist() for line in ax.images[0].get_array()]
    assert lines[:4] == [[0, 1, 2], list(range(3, 24)), list(range(24, 44)), []]


def test_the_trade_off_shows_means_over_the_seeds_and_rings_one_lambda():
    rows = [("EXACT", 1, 2, 5), ("EXACT", 1, 4, 7), ("EXACT", 10, 1, 9), ("NO EWC", 0, 8, 3), ("before", None, 0.5, 20)]
    runs = pd.DataFrame(rows, columns=["estimator", "lam", "a", "b"])
    lines = {line.get_label(): line for line in plot_trade_off(runs, old="a", new="b", ring=1).axes[0].lines}
    assert lines["EXACT"].get_xydata().tolist() == [[6, 3], [9, 1]]
    assert lines["λ = 1"].get_xydata().tolist() == [[6, 3]]
    assert lines["no EWC"].get_ydata() == [8, 8]
    assert lines["before b"].get_ydata() == [0.5, 0.5]
