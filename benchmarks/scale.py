"""Big batches: submit, work and export, urgent work behind a backlog, and a full store."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import commands, producer
from benchmarks.processes import Child, cpu_s, wait_until
from benchmarks.project import (
    AMPLE_QUOTA,
    OPERATION,
    UNSHARED,
    Project,
    project,
    prompt,
    prompts,
    write_prompts,
)
from benchmarks.provider import URGENT, Provider
from benchmarks.report import choose_parts, run_parts, table
from benchmarks.scoring import answers, span_s

URGENT_LIMIT_S = 240
RUN_LIMIT_S = 4 * 3600


def _streamed(site: Project, name: str, rows: int, command: Callable[[], Child]) -> list[object]:
    site.cloud.set_latency(0.02)
    before_s = cpu_s(site.cloud.pid)
    child = command()
    cloud_s = max(cpu_s(site.cloud.pid) - before_s, 0.01)
    site.cloud.set_latency(0)
    return [name, rows, rows / child.wall_s, child.peak_mb, child.cpu_s / child.wall_s, rows / cloud_s]


def batches(quick: bool) -> None:
    """The soak is the largest batch's work, which the exports need anyway."""

    def rows() -> Iterator[list[object]]:
        for size in sizes:
            with (
                Provider(latency_s=0.1) as provider,
                project(provider.url, concurrency=500, **AMPLE_QUOTA) as site,
            ):
                yield _streamed(site, "submit", size, lambda size=size: site.submit(size))
                with site.start("work", "--until-idle") as worker:
                    worker.finish(1800)
                for form in ("jsonl", "csv", "xlsx"):
                    export = ("results", "bench", "-o", f"out.{form}")
                    yield _streamed(site, f"export {form}", size, lambda export=export: site.run(*export))
            if len(answers(provider.log)) != size:
                raise RuntimeError("The worker left before the batch was done.")
            soaks.append((worker, provider))

    sizes, soaks = (1000,) if quick else (10_000, 100_000), []
    table(
        "Rows of 1 KB, with 20 ms on every cloud request, start-up included. The cloud's ceiling is the "
        "rate at which it would fill its one core.",
        ["Command", "Rows", "Rows a second", "Peak MB", "Cores used", "The local cloud's ceiling"],
        rows(),
    )
    _soak(*soaks[-1])


def _soak(worker: Child, provider: Provider) -> None:
    done = sorted(answers(provider.log), key=lambda call: call.end_s)

    def row(tenth: int) -> list[object]:
        calls = done[tenth * len(done) // 10 : (tenth + 1) * len(done) // 10]
        start_s, end_s = calls[0].end_s, calls[-1].end_s
        sizes = [size for at_s, size in worker.memory_mb if start_s <= at_s - provider.started_s <= end_s]
        return [tenth + 1, len(calls) / (end_s - start_s), statistics.median(sizes) if sizes else "too short"]

    caption = f"One worker, {len(done):,} tasks, {len(provider.log):,} calls, {span_s(provider.log):.0f} s."
    table(caption, ["Tenth", "Tasks a second", "Median MB"], map(row, (0, 1, 4, 8, 9)))


def whole_run(quick: bool) -> None:
    run_twice(300 if quick else 10_000)


def run_twice(rows: int) -> None:
    def row(name: str) -> list[object]:
        before, output = provider.stats()["calls"], site.folder / f"{name}.jsonl"
        with site.start("run", path, "-o", output, "--operation", OPERATION, "--workers", 2) as child:
            child.finish(RUN_LIMIT_S)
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
    if outcomes != [(rows, rows), (0, rows)]:
        raise RuntimeError("A row is missing, out of place or was bought twice.")


def _answered_in_place(output: Path, rows: int) -> int:
    with output.open() as file:
        return sum(
            result["state"] == "succeeded" and result["input"]["text"] == text
            for result, text in zip(map(json.loads, file), prompts(rows), strict=True)
        )


def large_inputs(quick: bool) -> None:
    tasks = 20 if quick else 500

    def row(name: str, text: str) -> list[object]:
        with Provider(latency_s=0.1) as provider, project(provider.url, concurrency=500, tpm=10**12) as site:
            producer.put_inputs(site, ["large"], text)
            producer.send(site, producer.task_ids(tasks), input_of="large", operation=UNSHARED)
            worker = site.run("work", "--until-idle")
            return [name, provider.answered(), provider.stats()["peak_in_flight"], worker.peak_mb]

    english = prompt("large", 6 * 2**20 // 4)
    # One emoji makes Python keep four bytes for every character.
    texts = {"English": english, "Chinese": "large " + "潮" * 2**21, "English with an emoji": english + "🌊"}
    table(
        f"{tasks} inputs of 6 MB on a worker that is set for 512 MB.",
        ["Text", "Answered", "Peak in flight", "Peak MB"],
        (row(*each) for each in texts.items()),
    )


def _urgent_s(backlog: int, *, has_client: bool = False, to_lane: bool = False) -> float | str:
    with Provider(latency_s=1) as provider, project(provider.url, concurrency=200, rpm=3000) as site:
        if has_client:
            site.submit(backlog)
        else:
            producer.put_inputs(site, ["backlog", URGENT])
            producer.send(site, producer.task_ids(backlog), input_of="backlog", operation=UNSHARED)
        with site.client() as client, site.start("work") as worker:
            worker.work_until(lambda: provider.answered() >= 100, 120)
            sent_s = time.monotonic()
            if has_client:
                client.submit(prompt(URGENT), operation=OPERATION, priority="high")
            else:
                lane = site.cloud.site.ticket_queue if to_lane else None
                producer.send(site, [URGENT], priority="high", to=lane)
            try:
                wait_until(provider.has_seen_urgent, URGENT_LIMIT_S)
            except TimeoutError:
                return f"over {URGENT_LIMIT_S}"
            return time.monotonic() - sent_s


def urgent(quick: bool) -> None:
    backlog = 1000 if quick else 100_000
    senders = {
        "Tidegate's client": {"has_client": True},
        "Vendor's SDK, to NAME-high, backlog not yet ingested": {"to_lane": True},
        "Vendor's SDK, to the inbox, backlog not yet ingested": {},
    }
    table(
        f"One urgent task behind {backlog:,}, while a worker uses a quota of 50 calls a second.",
        ["Producer", "Seconds to its call"],
        ([name, _urgent_s(backlog, **how)] for name, how in senders.items()),
    )


def turns(quick: bool) -> None:
    backlog = 1000 if quick else 100_000
    with Provider(latency_s=1) as provider, project(provider.url, concurrency=50) as site:
        site.submit(backlog)
        with site.client() as client, site.start("work") as worker:
            worker.work_until(lambda: provider.answered() >= 200, 120)
            sent_s = time.monotonic()
            client.submit_many(prompts(10, "few"), operation=OPERATION, batch="few")
            states = [task.state for task in client.results("few", timeout_s=URGENT_LIMIT_S)]
            waited_s = time.monotonic() - sent_s
    table(
        f"Ten tasks behind a batch of {backlog:,} of the same priority, with 50 calls of about 1 s at once.",
        ["Succeeded", "Seconds from submitting to the last result"],
        [[states.count("succeeded"), waited_s]],
    )


PARTS = {
    "turns": turns,
    "batches": batches,
    "run": whole_run,
    "large": large_inputs,
    "urgent": urgent,
    "commands": commands.at_two_sizes,
    "full_store": commands.with_a_full_store,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    choose_parts(parser, PARTS)


def run(options: argparse.Namespace) -> bool:
    return run_parts(options, PARTS)
