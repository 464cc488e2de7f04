import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ewc_nb import load_results, save_results
from ewc_nb.experiments.presets import get_preset
from ewc_nb.results import schema
from ewc_nb.results.summary import curves

# Written out in full, so that a change to the format cannot pass unnoticed.
FORMAT_1 = (
    "format,preset,estimator,family,n,b,normalize,lam,seed,status,accuracy,"
    "accuracy_1,accuracy_2,accuracy_3,accuracy_4,accuracy_5,learned_1,learned_2,learned_3,learned_4,learned_5,"
    "trace_1,trace_2,trace_3,trace_4,trace_5,seconds,settings,data,device,versions\n"
    '1,digits,"BATCHED (b=32, sum)",BATCHED,,32,False,1e+13,0,ok,0.8,0.6,0.7,0.8,0.9,1,1,1,1,1,1,'
    "1.5e-07,2,3,4,5,0.25,mlp steps=200 lr=0.003,digits:abc,cpu,ewc-nb 0.1.0 torch 2.14.1\n"
    "1,digits,EXACT (n=12),EXACT,12,,True,0.1,1,diverged,,,,,,,1,,,,,"
    "0.5,,,,,0.25,mlp steps=200 lr=0.003,digits:abc,cpu,ewc-nb 0.1.0 torch 2.14.1\n"
)


@pytest.fixture
def write(tmp_path):
    def write(content=FORMAT_1, name="runs.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_format_1_opens_whole(write):
    runs = load_results(write())
    assert runs.loc[0, ["estimator", "b", "lam", "accuracy_2", "trace_1"]].tolist() == [
        *("BATCHED (b=32, sum)", 32, 1e13, 0.7, 1.5e-7)
    ]
    assert runs.loc[1, ["n", "normalize", "status"]].tolist() == [12, True, "diverged"]


FORMAT_2 = (
    "format,preset,estimator,family,n,b,normalize,lam,seed,status,accuracy,accuracy_1,accuracy_2,learned_1,learned_2,"
    "trace_1,trace_2,seconds,settings,data,device,versions,code\n"
    "2,Mine,my_fisher,my_fisher,,,False,10,9223372036854775807,ok,0.75,0.5,1,0.9,1,2,inf,0.25,"
    "own:0123456789ab steps=5 batch=8 lr=0.001,own:ba9876543210,cpu,ewc-nb 0.1.0 torch 2.14.1,py:123e45678901\n"
)


def test_format_2_opens_whole_with_any_seed_and_an_overflown_trace(write):
    runs = load_results(write(FORMAT_2))
    assert runs.loc[0, ["seed", "trace_2", "code"]].tolist() == [2**63 - 1, np.inf, "py:123e45678901"]
    assert load_results(write(FORMAT_1.replace("1.5e-07", "inf"))).trace_1[0] == np.inf
    with pytest.raises(ValueError, match="a spreadsheet has rounded it"):
        load_results(write(FORMAT_2.replace("9223372036854775807", "9.00719925474099E+15")))


FORMAT_3 = (
    "format,preset,estimator,family,n,b,normalize,lam,seed,accuracy,accuracy_1,accuracy_2,learned_1,learned_2,"
    "trace_1,trace_2,test_accuracy,seconds,settings,data,device,versions,code,status\n"
    "3,Mine,my_fisher,my_fisher,,,False,3162277.66017,0,0.75,0.5,1,0.9,1,2,3,0.7,0.25,"
    "probe:01ab/500/-20 steps=5 batch=8 lr=0.001 hold_out=0.2,probe:23cd/7,cpu,ewc-nb 0.1.0,probe:45ef/100,ok\n"
    "3,Größe,NO EWC,NO EWC,,,False,0,0,,,,,,,,,2,loop:source:0123456789,,,ewc-nb 0.1.0,,diverged\n"
)


FORMAT_4 = (
    "format,preset,estimator,family,n,b,normalize,lam,seed,accuracy,accuracy_1,accuracy_2,learned_1,learned_2,"
    "trace_1,trace_2,test_accuracy,seconds,settings,data,device,versions,code,reached,status\n"
    "4,Mine,my_fisher,my_fisher,,,False,10,0,0.75,0.5,1,0.9,1,2,3,0.7,0.25,"
    "code:01ab steps=5 batch=8 lr=0.001,tasks:23cd,cpu,ewc-nb 0.1.0,code:45ef,my_fisher=67ab RATE=89cd,ok\n"
)
FORMAT_3_REWRITTEN = re.sub(r"(?m)^3(,.*),(ok|diverged)$", r"4\1,,\2", FORMAT_3.replace(",status", ",reached,status"))


def test_format_4_is_written_as_it_is_read(write, tmp_path):
    save_results(load_results(write(FORMAT_4)), tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text("utf-8") == FORMAT_4


def test_format_3_is_rewritten_with_all_its_cells(write, tmp_path):
    runs = load_results(write(FORMAT_3))
    assert runs.loc[0, ["lam", "test_accuracy", "code"]].tolist() == [3162277.66017, 0.7, "probe:45ef/100"]
    save_results(runs, tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text("utf-8") == FORMAT_3_REWRITTEN


def test_a_kill_in_the_middle_of_a_save_loses_and_changes_no_earlier_row(write):
    whole = FORMAT_3.encode()
    last_row = load_results(write(whole))[1:]
    start = whole.rindex(b"\n", 0, -1) + 1
    for end in [*range(start, len(whole) - 4, 9), *range(len(whole) - 4, len(whole))]:
        path = write(whole[:end])
        assert len(schema.read_file(path)[0]) == (2 if end == len(whole) - 1 else 1)
        save_results(last_row, path)
        assert path.read_text("utf-8") == FORMAT_3_REWRITTEN


def test_rounding_by_another_machine_or_a_spreadsheet_splits_nothing(write):
    other = FORMAT_3.replace("/500/-20", "/503/-18").replace("/100", "/99").replace("7.66017,0,", "7.66,1,")
    runs = load_results(write(FORMAT_3), write(other, "other.csv")).query("lam > 0")
    assert runs.seed.tolist() == [0, 1]
    assert runs[["preset", "estimator", "lam"]].nunique().tolist() == [1, 1, 1]


def test_a_folder_with_a_presets_name_is_never_taken_for_the_stored_sweep():
    Path("digits").mkdir()
    Path("digits/pixels.csv").write_text("a,b\n1,2\n")
    assert len(load_results("digits")) == 30 * 71
    Path("digits/pixels.csv").write_text(FORMAT_1)
    with pytest.raises(ValueError, match=r'Write load_results\("./digits"\)'):
        load_results("digits")
    assert len(load_results("./digits")) == 2
    assert len(load_results(get_preset("digits"))) == 30 * 71


def test_a_pool_takes_a_file_without_an_extension_and_passes_over_an_average(write, tmp_path):
    write(FORMAT_1 + "Average,,,,,,,,,,0.8\n", "anna")
    with pytest.warns(UserWarning, match="anna, line 4 is no run"):
        assert len(load_results(tmp_path)) == 2


def test_a_format_1_file_takes_rows_of_other_lengths_and_keeps_its_own(write):
    path, before, new = write(), load_results(write(name="copy.csv")), load_results(write(FORMAT_2, "new.csv"))
    save_results(new, path)
    both = load_results(path)
    pd.testing.assert_frame_equal(both[:2], before.assign(format=4))
    assert curves(both[2:])[["old", "new"]].to_numpy().tolist() == [[50, 100]]


def test_two_students_functions_of_one_name_both_count(write):
    files = write(FORMAT_2), write(FORMAT_2.replace("py:1", "py:f"), "b.csv"), write(FORMAT_2, "c.csv")
    with pytest.warns(UserWarning, match="share the name my_fisher"):
        assert load_results(files).estimator.tolist() == ["my_fisher (variant 1)", "my_fisher (variant 2)"]


def test_a_pool_names_what_it_leaves_out_and_goes_on(write, tmp_path):
    write()
    write(b"PK\x03\x04", "anna.xlsx")
    write("name,mark\nJosé,1\n".encode("cp1252"), "marks.csv")
    write("preset,estimator,lam,mean\ndigits,EXACT,1,0.9\n", "summary.csv")
    write(FORMAT_1[:-60], "truncated.csv")
    with pytest.warns(UserWarning) as caught:
        assert len(load_results(tmp_path)) == 2
    for name, warning in zip(["marks.csv", "summary.csv", "truncated.csv", "anna.xlsx"], caught, strict=True):
        assert name in str(warning.message)


def resaved(delimiter=",", cell=str, order=1):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        map(cell, row[::order]) for row in csv.reader(FORMAT_1.splitlines())
    )
    return text.getvalue()


SPREADSHEETS = {
    "crlf": resaved(),
    "semicolons": resaved(";"),
    "decimal commas": resaved(";", lambda c: c.replace(".", ",") if c[:1].isdigit() else c),
    "tabs": resaved("\t"),
    "padded with empty cells": FORMAT_1.replace("2.14.1\n", "2.14.1,,\n"),
    "byte-order mark": FORMAT_1.encode("utf-8-sig"),
    "title and blank rows": "My results,,\n\n" + FORMAT_1.replace("\n", "\n,,,\n\n"),
    "no-break spaces": FORMAT_1.replace(" ", "\N{NO-BREAK SPACE}"),
    "upper case": FORMAT_1.upper(),
    "lower case": FORMAT_1.lower(),
    "columns reversed": resaved(order=-1),
    "two files pasted together": FORMAT_1 * 2,
}


@pytest.mark.parametrize("name", SPREADSHEETS)
def test_a_trip_through_a_spreadsheet_changes_nothing(write, name):
    found, expected = load_results(write(SPREADSHEETS[name], "other.csv")), load_results(write())
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "not a results file"),
        (FORMAT_1.replace("\n1,", "\n5,"), "format 5. Upgrade"),
        (FORMAT_1.replace("ok,0.8", "ok,80%"), "line 2: accuracy is '80%'"),
        (FORMAT_1.replace("ok,0.8", "ok,80"), "out of range"),
        (FORMAT_1.replace("ok,0.8", "ok,"), "no accuracy"),
        (FORMAT_1.replace("seconds", "time"), "exactly once: seconds"),
        (FORMAT_1[:-60], "line 3"),
        (("é" + FORMAT_1).encode("cp1252"), "CSV UTF-8"),
        (FORMAT_1.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_damage_is_named(write, content, message):
    with pytest.raises(ValueError, match=message):
        load_results(write(content))


def test_a_file_above_the_limit_is_refused_unread(write):
    with (path := write()).open("r+b") as file:
        file.truncate(schema.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit is 50 MB"):
        load_results(path)


def test_the_same_run_from_two_machines_counts_once(write, tmp_path):
    paths = write(), write(FORMAT_1.replace("ok,0.8", "ok,0.81").replace("cpu", "cuda"), "second.csv")
    write(FORMAT_1.replace(",0,ok", ",7,ok"), "third.CSV")
    write("name,grade\n", "marks.csv")
    assert len(load_results(paths[0], paths[0])) == 2
    with pytest.warns(UserWarning, match=r"second\.csv repeats 1 run with other accuracies"):
        assert load_results(paths).accuracy[0] == 0.8
    paths[1].unlink()
    with pytest.warns(UserWarning, match=r"marks\.csv is not a results file"):
        assert sorted(load_results(tmp_path).seed) == [0, 1, 7]


@pytest.mark.parametrize(("old", "new"), [("steps=200", "steps=100"), ("digits:abc", "digits:xyz")])
def test_other_settings_or_data_are_named_and_kept_apart(write, old, new):
    with pytest.warns(UserWarning, match=new):
        runs = load_results(write(), write(FORMAT_1.replace(old, new), "other.csv"))
    assert runs.preset.value_counts().tolist() == [2, 2]
    with pytest.raises(ValueError, match="mix the presets"):
        curves(runs)


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a", "'quoted"])
def test_text_never_becomes_a_formula(write, tmp_path, name):
    save_results(load_results(write()).assign(estimator=name), tmp_path / "out.csv")
    assert set(pd.read_csv(tmp_path / "out.csv").estimator) == {"'" + name}
    assert set(load_results(tmp_path / "out.csv").estimator) == {name}


def test_missing_sources_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a file, a folder nor a preset"):
        load_results("minst")
    with pytest.raises(FileNotFoundError, match="holds no results"):
        load_results(tmp_path)
    with pytest.raises(ValueError, match="No cifar10 sweep is stored"):
        load_results("cifar10")
