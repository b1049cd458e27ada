"""A million rows through `tidegate run`, twice. It takes about an hour, so `make bench` leaves it out."""

import argparse
import json
from pathlib import Path

from benchmarks.project import AMPLE_QUOTA, OPERATION, project, prompts, write_prompts
from benchmarks.provider import Provider
from benchmarks.report import table

LIMIT_S = 4 * 3600


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=1_000_000)


def run(options: argparse.Namespace) -> bool:
    rows = 300 if options.quick else options.rows

    def row(name: str) -> list[object]:
        before, output = provider.stats()["calls"], site.folder / f"{name}.jsonl"
        with site.start("run", path, "-o", output, "--operation", OPERATION, "--workers", 2) as child:
            child.finish(LIMIT_S)
        calls, right = provider.stats()["calls"] - before, _answered_in_place(output, rows)
        outcomes.append((calls, right))
        return [name, child.wall_s, calls, right, child.peak_mb, child.child_peak_mb or "none seen"]

    outcomes: list[tuple[int, int]] = []
    with Provider(latency_s=0.1) as provider, project(provider.url, concurrency=500, **AMPLE_QUOTA) as site:
        path = write_prompts(site.folder / "in.jsonl", prompts(rows))
        table(
            f"`tidegate run --workers 2` on {rows:,} rows of 1 KB.",
            ["Run", "Seconds", "Calls", "Rows answered in place", "Peak MB, command", "Peak MB, a child"],
            map(row, ("First", "Again")),
        )
    return outcomes == [(rows, rows), (0, rows)]


def _answered_in_place(output: Path, rows: int) -> int:
    with output.open() as file:
        return sum(
            result["state"] == "succeeded" and result["input"]["text"] == text
            for result, text in zip(map(json.loads, file), prompts(rows), strict=True)
        )
