"""A million rows through `tidegate run`, twice. It takes about an hour, so `make bench` leaves it out."""

import argparse

from benchmarks.scale import run_twice


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=1_000_000)


def run(options: argparse.Namespace) -> bool:
    run_twice(300 if options.quick else options.rows)
    return True
