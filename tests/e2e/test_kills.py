"""Real signals to real processes."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.support.local_cloud import wait_until
from tests.support.project import finish
from tidegate.local.provider import BatchPace

TEXTS = [f"quick {number}" for number in range(30)] + [f"slow {number}" for number in range(10)]
SLOW = TEXTS[30:]


@pytest.fixture
def release(project):
    """Thirty tasks that end at once, and ten whose calls are held."""
    project.configure("[queue]\nvisibility = 2", model="timeout = 20")
    project.write_rows({"text": text} for text in TEXTS)
    return project.hold_calls(lambda prompt: prompt.startswith("slow"))


def wait_for_the_quick_ones(project):
    wait_until(lambda: len(project.model.calls) == len(TEXTS))
    with project.client() as client:
        wait_until(lambda: client.status().running == len(SLOW))


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


def test_a_killed_worker_costs_only_the_calls_it_had_in_flight(project, release):
    with project.client() as client:
        client.submit_file(project.folder / "in.jsonl", batch="b")
        worker = project.start("work")
        wait_for_the_quick_ones(project)

        worker.kill()
        release.set()
        project.tidegate("work", "--until-idle")

        tasks = list(client.results("b", timeout_s=0))
    assert [task.output for task in tasks] == [f"re: {text}" for text in TEXTS]
    assert Counter(project.prompts()) == Counter(TEXTS + SLOW)
    assert sum(task.possibly_billed_calls for task in tasks) == len(SLOW)


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="finds the workers through /proc")
def test_a_run_that_is_killed_with_its_cloud_resumes(project, release):
    run = project.start("run", "in.jsonl", "-o", "out.jsonl", "--workers", "2")
    wait_for_the_quick_ones(project)
    victims = [run.pid, *children_of(run.pid)]
    assert json.loads((project.folder / ".tidegate" / "local.json").read_text())["pid"] in victims

    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    release.set()
    project.run()

    assert [row["output"] for row in project.read_rows()] == [f"re: {text}" for text in TEXTS]
    assert Counter(project.prompts()) == Counter(TEXTS + SLOW)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_its_batch_paused(project, number):
    project.configure(model="concurrency = 4")
    project.write_rows({"text": text} for text in TEXTS)
    release = project.hold_calls()
    with project.client() as client:
        run = project.start("run", "in.jsonl", "-o", "out.jsonl", "--batch", "b")
        wait_until(lambda: len(project.model.calls) == 4)

        run.send_signal(number)
        wait_until(lambda: client.batch("b").pause and client.status().workers == 0)
        release.set()
        wait_until(lambda: client.batch("b").counts["succeeded"] == 4)

        if number == signal.SIGINT:
            told = finish(run, expect=130).stderr
            assert "Batch b is paused" in told
            assert told.splitlines()[-1].startswith("This run: 4 calls")
        assert (client.batch("b").pause.reason, len(project.model.calls)) == ("interrupted", 4)


def test_a_run_whose_local_cloud_is_killed_ends_and_says_to_run_it_again(project):
    project.write_rows([{"text": "a"}])
    project.hold_calls()
    run = project.start("run", "in.jsonl", "-o", "out.jsonl")
    wait_until(lambda: project.model.calls)

    os.kill(json.loads((project.folder / ".tidegate" / "local.json").read_text())["pid"], signal.SIGKILL)

    run.wait(timeout=30)  # It waits for its worker, so that has gone too.
    assert "The local cloud has stopped" in finish(run, expect=1).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_calls_finish_and_hands_back_the_rest(project, number):
    project.configure(model="concurrency = 4")
    release = project.hold_calls()
    with project.client() as client:
        client.submit_many(TEXTS, operation="summarize", batch="b")
        worker = project.start("work")
        wait_until(lambda: len(project.model.calls) == 4)

        worker.send_signal(number)
        wait_until(lambda: client.status().workers == 0)
        release.set()
        finish(worker)

        wait_until(lambda: client.status("b").running == 0)
        status = client.status("b")
    assert (status.succeeded, status.waiting, len(project.model.calls)) == (4, 36, 4)


def test_an_answer_is_kept_through_a_storage_outage(project):
    release = project.hold_calls()
    with project.cloud() as cloud, project.client() as client:
        task_id = client.submit("precious", operation="summarize")
        worker = project.start("work", "--until-idle")
        wait_until(lambda: project.model.calls)

        cloud.fail("oss", "PutObject", times=None)
        release.set()
        next(line for line in worker.stderr if "save_failed" in line)
        cloud.heal()
        finish(worker)

        assert client.task(task_id).output == "re: precious"
    assert len(project.model.calls) == 1


def test_ctrl_c_with_lines_at_the_provider_says_so_and_the_next_run_buys_only_the_rest(project):
    project.configure(model="batch_min_wait = 2\nrpm = 6000")
    project.write_rows({"text": text} for text in TEXTS)
    batch_api, totals = project.model.batch_api, project.model.ledger.totals
    batch_api.pace = BatchPace(stalls_at=0.5)
    run = project.start("run", "in.jsonl", "-o", "out.jsonl", "--by", "90s")
    wait_until(lambda: totals["batch_calls"])

    run.send_signal(signal.SIGINT)
    assert "Its batch at the provider is being cancelled" in finish(run, expect=130).stderr
    batch_api.pace = BatchPace()
    project.run("--by", "90s")

    assert [row["output"] for row in project.read_rows()] == [f"re: {text}" for text in TEXTS]
    assert totals["batch_calls"] + len(project.model.calls) == len(TEXTS)
