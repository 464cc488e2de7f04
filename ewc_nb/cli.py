"""The `ewc-nb` command. Each subcommand imports what it needs, so that none waits for another's libraries."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from ewc_nb.engine.estimators import check_count
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.version import __version__


def split(values: Sequence[str] | None) -> list[str] | None:
    """Lists come with spaces or with commas. A comma inside brackets belongs to a name."""
    if values is None:
        return None
    return [part for value in values for part in re.split(r",(?![^(]*\))", value) if part.strip()]


def number(text: str) -> float:
    """As `float`, but it names the remedy, and takes no 000 that is the second half of 10 000."""
    if "," in text or re.match(r"0\d", text):
        raise argparse.ArgumentTypeError(f"{text} is ambiguous. Put spaces between numbers, as in 0.5 2500 1e6.")
    return float(text)


def with_values_joined(argv: Sequence[str]) -> list[str]:
    """JupyterLab's `--port 8899` as `--port=8899`, or its value would be taken for our folder."""
    joined: list[str] = []
    for word in argv:
        if joined and re.fullmatch(r"--?[^=]+", joined[-1]) and not word.startswith("-") and find_spec("jupyterlab"):
            from jupyterlab.labapp import LabApp

            if joined[-1].lstrip("-") not in LabApp.flags:
                word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


def run_sweep(args: argparse.Namespace) -> None:
    from ewc_nb.results.reporting import readable
    from ewc_nb.results.summary import best
    from ewc_nb.sweeps.sweep import sweep

    runs = sweep(
        args.preset,
        seeds=range(args.first_seed, args.first_seed + check_count("--seeds", args.seeds)),
        estimators=split(args.estimators),
        lambdas=args.lambdas,
        normalize=args.normalize,
        device=args.device,
        out=args.out,
        scheduler=args.scheduler,
    )
    diverged = int((runs.status != "ok").sum())
    if diverged < len(runs):
        table = readable(best(runs)).rename(columns={"best λ": "best lambda"}).to_string()
        print(table.replace("λ", "lambda").replace("± ", "  "))  # in ASCII, for any console
    print(f"{len(runs)} runs are in {args.out}." + (f" {diverged} of them diverged." if diverged else ""))


def run_download(args: argparse.Namespace) -> None:
    from ewc_nb.experiments.downloads import DATASETS, data_folder, download

    unknown = set(args.datasets) - set(DATASETS)
    if unknown:
        raise ValueError(f"There is no data set {unknown.pop()!r}. Choose from: {', '.join(DATASETS)}.")
    failures = []
    for dataset in args.datasets or DATASETS:
        try:
            download(dataset)
            print(f"{dataset} is verified, in {data_folder()}.")
        except OSError as error:  # one slow host should not cost the other data set
            failures.append(str(error))
    if failures:
        raise OSError("\n".join(failures))


def chosen_course(args: argparse.Namespace) -> Path:
    """What --from names. Without it, our lessons, which is said at once, since running them takes minutes."""
    from ewc_nb.publish.course_files import LESSONS, holds_the_course
    from ewc_nb.publish.folders import Purpose, purpose_of

    if args.course is None:
        print(f"Using the package's own lessons, in {LESSONS}.", flush=True)
        for copy in sorted({Path(), *(path.parent for path in Path().glob("*/[0-9]*.ipynb"))}):
            if purpose_of(copy) in (None, Purpose.SOURCE) and holds_the_course(copy) and copy.resolve() != LESSONS:
                print(f"Your copy in {copy} is not used. To hand it out, add: --from {shlex.quote(str(copy))}")
    elif not args.course.exists():
        raise ValueError(f"There is no {args.course}. After --from, name the folder of your lessons, or one notebook.")
    return args.course or LESSONS


def run_handout(args: argparse.Namespace) -> None:
    from ewc_nb.publish.handout import write_handout, write_homework

    if args.homework and args.html:
        raise ValueError("Choose --homework or --html. The homework's folder holds solutions, and is no site.")
    course = chosen_course(args)
    if course.resolve().is_relative_to(args.folder.resolve()):
        raise ValueError(f"Nothing was written. {args.folder} holds the lessons themselves. Name another folder.")
    if args.homework:
        outcome, notes = write_homework(args.folder, course, args.source)
    else:
        outcome, notes = write_handout(args.folder, course, args.solutions, args.html, args.source)
    print(f"Wrote {len(outcome['written'])} files from {course} to {args.folder}.")
    for note in notes:
        print(note)
    frames = [path for path in outcome["removed"] if path.parent == args.folder / "frames"]
    if frames:
        print(f"Removed {len(frames)} pictures of widgets from {frames[0].parent}, which no page shows any more.")
    for path in outcome["removed"]:
        if path not in frames:
            print(f"Removed {path}, which is no longer in the course.")
    for path in outcome["kept"]:
        print(f"Kept {path}, which was edited or is not ours. Move it away to get a new copy.")


def run_slides(args: argparse.Namespace) -> None:
    from ewc_nb.publish.handout import write_slides

    lecture = write_slides(args.file, chosen_course(args))
    print(f"Wrote the slides of {lecture} to {args.file}. Open it in a browser, and press PageDown.")


def run_check(args: argparse.Namespace) -> None:
    if find_spec("papermill") is None:
        raise ValueError("papermill is not installed here. Run: pip install papermill")
    from ewc_nb.publish.running import check_notebooks, parameter_value

    parameters = {name: parameter_value(value) for name, value in args.parameter}
    timeout = check_count("--timeout", args.timeout)
    out = args.out or Path(tempfile.mkdtemp(prefix="ewc-nb-check-"))
    failed = 0
    for path, failures in check_notebooks(args.folder, out, parameters, timeout):
        if failures:
            failed += 1
            print(*(f"FAILED {path}, {failure}" for failure in failures), sep="\n", file=sys.stderr, flush=True)
        else:
            print(f"passed {path}", flush=True)
    print(f"The executed notebooks are in {out}.")
    if failed:
        raise ValueError(f"{failed} of the notebooks failed.")


def run_new(args: argparse.Namespace) -> None:
    from ewc_nb.publish.handout import copy_lessons

    if not copy_lessons(args.folder):
        raise ValueError(f"Nothing was written. {args.folder} holds notebooks or a handout already. Name a new folder.")
    folder = shlex.quote(str(args.folder))
    print(f"Copied the course to {args.folder}, with its solutions. To edit it, run: ewc-nb lab {folder}")


def run_lab(args: argparse.Namespace) -> None:
    from ewc_nb.publish.course_files import INSTALLED, LESSONS, holds_the_course, lessons
    from ewc_nb.publish.handout import copy_lessons

    if find_spec("jupyterlab") is None:
        raise ValueError("JupyterLab is not installed here. Run: pip install jupyterlab")
    if args.folder:
        folder = args.folder
    elif holds_the_course(Path()):
        folder = Path.cwd()
    else:
        folder = Path("ewc-nb-lessons") if INSTALLED else LESSONS
    if copy_lessons(folder):
        print(f"Copied the course to {folder}, with its solutions. Opening it.", flush=True)
    elif holds_the_course(folder):
        print(f"Opening the lessons in {folder}.", flush=True)
    else:
        print(f"Opening {folder} as it is. For a new copy of the course, name a new folder.", flush=True)
    first = [f"--LabApp.default_url=/lab/tree/{quote(path.name)}" for path in lessons(folder)[:1]]
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}", *first, *args.jupyter]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in a container
        command.append("--allow-root")
    # So that `ewc-nb` is found in Jupyter's terminals and cells, although `make lab` activates no environment.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if os.name == "posix":
        os.execv(sys.executable, command)  # so that Ctrl-C reaches Jupyter alone
    raise SystemExit(subprocess.call(command))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ewc-nb", description="Lessons and sweeps on the Fisher Information in EWC.")
    parser.add_argument("--version", action="version", version=f"ewc-nb {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    lab = commands.add_parser("lab", help="open the lessons in JupyterLab", epilog="Other options go to JupyterLab.")
    lab.add_argument(
        "folder", nargs="?", type=Path, metavar="DIR", help="gets a copy of the course if it has no notebooks"
    )
    lab.set_defaults(run=run_lab)

    new = commands.add_parser("new", help="copy the course, with its solutions, for you to edit")
    new.add_argument("folder", type=Path, metavar="DIR", help="a folder that has no notebooks")
    new.set_defaults(run=run_new)

    sweep = commands.add_parser("sweep", help="train each estimator at each lambda; the same command resumes")
    sweep.add_argument("--preset", default="digits", metavar="NAME", help=f"{', '.join(PRESETS)} (default: digits)")
    sweep.add_argument("--seeds", type=int, default=3, metavar="N", help="how many (default: 3)")
    sweep.add_argument("--first-seed", type=int, default=0, metavar="K", help="default: 0")
    sweep.add_argument("--out", required=True, metavar="F.csv", help="gets each run as it ends")
    sweep.add_argument(
        "--estimators",
        nargs="+",
        metavar="NAME",
        help="exact, exact-n, sample, empirical, batched (the default five); signs, batched-sum, uniform, shuffled; "
        "or with a size, as in 'exact(n=100)'",
    )
    sweep.add_argument(
        "--lambdas",
        nargs="+",
        type=number,
        metavar="X",
        help="default: 1, 10, ... 1e13 (the scaled-down CIFAR-10 presets have their own)",
    )
    sweep.add_argument("--normalize", action="store_true", help="scale each Fisher to sum to 1")
    sweep.add_argument(
        "--device", help="cpu, cuda, cuda:1, mps or another that torch offers (default: cuda where there is one)"
    )
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="train on this Dask cluster")
    sweep.set_defaults(run=run_sweep)
    # argparse would take -1e3 for an option, and hide the real complaint.
    sweep._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)")

    handout = commands.add_parser("handout", help="write student copies of the lessons")
    handout.add_argument("folder", type=Path, metavar="OUT", help="the folder to write")
    handout.add_argument(
        "--from", dest="course", type=Path, metavar="DIR", help="your own lessons, or one notebook (default: ours)"
    )
    handout.add_argument("--solutions", action="store_true", help="keep the solutions")
    handout.add_argument("--html", action="store_true", help="run the lessons, and write a site that needs no kernel")
    handout.add_argument("--homework", action="store_true", help="write a course folder for nbgrader")
    handout.add_argument("--source", metavar="URL", help="where the notebooks install ewc-nb from, as on Colab")
    handout.set_defaults(run=run_handout)

    slides = commands.add_parser("slides", help="run the lecture, and write it as slides that need no kernel")
    slides.add_argument("file", type=Path, metavar="FILE.html", help="the file to write")
    slides.add_argument("--from", dest="course", type=Path, metavar="DIR", help="your own lessons, or one notebook")
    slides.set_defaults(run=run_slides)

    check = commands.add_parser("check", help="run a folder's notebooks under papermill, as tests")
    check.add_argument("folder", type=Path, metavar="DIR", help="a folder of notebooks, or one notebook")
    check.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set in each notebook that has it: a number, true, false, none, a Python list, or text",
    )
    check.add_argument("--out", type=Path, metavar="OUT", help="for the executed copies (default: a temporary folder)")
    check.add_argument("--timeout", type=int, default=3600, metavar="S", help="seconds for one cell (default: 3600)")
    check.set_defaults(run=run_check)

    download = commands.add_parser("download", help="fetch and verify the data sets ahead of class")
    download.add_argument("datasets", nargs="*", metavar="NAME", help="mnist or cifar10 (default: both)")
    download.set_defaults(run=run_download)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    argv = sys.argv[1:] if argv is None else argv
    args, args_left = parser.parse_known_args(with_values_joined(argv) if "lab" in argv[:1] else argv)
    if args_left and args.run is not run_lab:
        parser.error(f"unrecognized arguments: {' '.join(args_left)}")
    args.jupyter = args_left
    try:
        args.run(args)
    except (ValueError, OSError, MemoryError) as error:
        print(f"ewc-nb: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\newc-nb: Stopped. What was finished is saved, and the same command goes on.", file=sys.stderr)
        return 130
    return 0
