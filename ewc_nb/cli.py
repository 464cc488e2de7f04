"""The `ewc-nb` command."""

import argparse
import re
import sys
from collections.abc import Sequence


def split(values: Sequence[str] | None) -> list[str] | None:
    """Lists come with spaces or with commas. A comma inside brackets belongs to a name."""
    return (
        values
        and [part for value in values for part in re.split(r",(?![^(]*\))", value) if part.strip()]
        or None
    )


def run_sweep(args: argparse.Namespace) -> None:
    from ewc_nb.experiments.sweeps import sweep

    sweep(
        args.preset,
        seeds=range(args.first_seed, args.first_seed + args.seeds),
        estimators=split(args.estimators),
        lambdas=split(args.lambdas),
        normalize=args.normalize,
        device=args.device,
        out=args.out,
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ewc-nb")
    sweep = parser.add_subparsers(required=True).add_parser("sweep")
    sweep.set_defaults(run=run_sweep)
    sweep.add_argument("--preset", default="digits")
    sweep.add_argument("--seeds", type=int, default=3)
    sweep.add_argument("--first-seed", type=int, default=0)
    sweep.add_argument("--estimators", nargs="+")
    sweep.add_argument("--lambdas", nargs="+")
    sweep.add_argument("--normalize", action="store_true")
    sweep.add_argument("--device")
    sweep.add_argument("--out", required=True)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError) as error:
        print(f"ewc-nb: {error}", file=sys.stderr)
        return 1
    return 0
