import dataclasses
import io
import itertools
import json
import math
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from rich.console import Console

from distcollect import cli
from distcollect.cli import status_plot, status_reader, status_table
from distcollect.report.journal import Entry
from distcollect.report.status import Recent, Sample, Status, write
from distcollect.util import private_folder
from tests.fakes import Count
from tests.helpers import collector, until
from tests.ranks import on_ranks, world
from tests.served_fakes import Drift, Pilot

RUN = "logs/ppo-20260301-120000-k3x9_a1b"


def node(number, **changes):
    job = f"48123456_{number}"
    return {
        "node": number,
        "host": f"gpu-a100-rack12-n{number:03}.cluster.example.org",
        "job_id": job,
        "state": "running",
        "queue_reason": None,
        "seconds_left": 7500.0,
        "log": f"/elsewhere/{RUN}/{job}_0_log.out",
        "restarts": 0,
        "busy_seconds": {"env": 0.0, "policy": 0.0, "packing": 0.0},
    } | changes


def write_run(folder=RUN, *, nodes=None, returns=(10.0, 30.0), wait_share=0.8, age=0, **changes):
    nodes, now = nodes or [node(0), node(1)], time.time() - age
    status = Status(
        state="alive",
        failure=None,
        host="login1",
        pid=77,
        started_at=now - 3600,
        written_at=now,
        total_frames=4_000_000,
        has_started=True,
        recent=Recent(
            frames_per_second=1200.0 * len(nodes),
            wait_share=wait_share,
            seconds_since_batch=0.0,
            node_frames_per_second=[1200.0] * len(nodes),
        ),
        stats={
            "frames": 1_000_000,
            "frames_per_second": 278.0,
            "policy_lag": 2,
            "episode_returns": list(returns),
            "nodes": nodes,
        },
        events=[],
        history=[],
    )
    if not Path(folder).exists():
        Path(folder).mkdir(parents=True, mode=0o700)
        private_folder.mark(Path(folder).absolute())
    write(dataclasses.replace(status, **changes), Path(folder).absolute())


def show(capsys, *words):
    assert cli.main(["status", *words]) == 0
    out, err = capsys.readouterr()
    assert not err
    return out


def refusal(capsys, *words):
    assert cli.main(["status", *words]) == 1
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1
    return err


def read():
    return status_reader.StatusReader(Path(RUN).absolute()).read()


def on_a_terminal(*, height):
    console = Console(file=io.StringIO(), width=80, height=height, color_system=None)
    console.print(status_table.render_to_fit(read(), console))
    return console.file.getvalue().splitlines()


def test_a_real_run_is_shown_and_drawn(capsys):
    with collector("dist-sync", Count, frames=3, batches=2, run_name="tiny") as running:
        list(running)
    capsys.readouterr()
    out = show(capsys, "--watch", "--plot", "plots/run.png")
    assert "finished" in out and "12 of 12 (100%)" in out and "node-1.log" in out and running.run_dir.name in out
    assert Path("plots/run.png").read_bytes().startswith(b"\x89PNG")
    shown = json.loads(show(capsys, "--json"))
    assert shown.pop("run")["state"] == "finished" and shown == running.stats()


def test_a_slow_policy_server_is_named(capsys):
    options = {"inference": "node", "num_workers_per_collector": 2}
    with collector("dist-sync", [Drift], Pilot(delay=0.02), frames=40, **options) as running:
        next(running)
        until(lambda: running.stats()["servers"][0]["is_bottleneck"])
    capsys.readouterr()
    out = " ".join(show(capsys).split())
    assert re.search(r"bottleneck the (learner and the )?policy server on node 0, cpu: the learner waits", out)
    assert re.search(r"servers node 0, cpu: stopped, busy \d+%, [\d.]+ rows a call", out)
    assert json.loads(show(capsys, "--json"))["servers"] == running.stats()["servers"]


def test_the_figures_and_the_nodes(capsys):
    waiting = node(1, state="pending", host=None, queue_reason="Priority", seconds_left=None, restarts=3)
    write_run(nodes=[node(0), waiting], events=[Entry(time=time.time(), kind="loss", text="node 1 was killed")])
    lines = [" ".join(line.split()) for line in show(capsys, RUN).splitlines()]
    assert {
        "frames 1,000,000 of 4,000,000 (25%)",
        "rate 2,400 frames/s lately, 278 overall",
        "lag 2 versions in the latest batch",
        "returns mean 20, from 10 to 30, in the last 2 episodes",
        "0 running gpu-a100-rack12-n000 48123456_0 2h05m 1,200 0 0s/0s/0s",
        "1 pending (Priority) 48123456_1 - 1,200 3 0s/0s/0s",
        f"Logs are {RUN}/<job>_0_log.out",
    } <= set(lines)
    assert any(line.endswith("node 1 was killed") for line in lines)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "alive for 1h00m"),
        ({"state": "finished", "age": 7200}, "finished 2h00m ago, after 1h00m"),
        ({"state": "failed", "failure": "ValueError: no\nLog: x"}, "after 1h00m: ValueError: no Log: x"),
        ({"state": "stopped"}, "the script ended the run before total_frames"),
        ({"age": 3 * 86400}, "silent for 3d00h: the learner was killed"),
        ({"wait_share": 0.02}, "the learner: it waits for batches 2% of the time"),
        ({"wait_share": 0.3}, "both: the learner waits for batches 30% of the time"),
        ({"wait_share": 0.8}, "the nodes: the learner waits for batches 80% of the time"),
        ({"recent": None}, "the nodes: they have not delivered the first batch"),
        ({"recent": None, "has_started": False}, "the learner: it has not asked for a batch"),
    ],
)
def test_the_verdicts(capsys, changes, words):
    write_run(**changes)
    assert words in show(capsys, RUN)


@pytest.mark.parametrize("skew", [-600, 600])
def test_a_wrong_clock_makes_no_run_silent_or_alive(monkeypatch, skew):
    write_run(age=skew)
    with monkeypatch.context() as patch:
        patch.setattr(status_reader, "_CONFIRMATION_SECONDS", 0.01)
        assert read().state == "silent"
    monkeypatch.setattr(time, "sleep", lambda seconds: write_run(age=skew))
    assert read().state == "alive"


def test_the_newest_run_is_the_one_that_started_last(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("a-20260302-080000-new", "z-20270101-000000-20260301-080000-old", "20260228-080000-older"):
        write_run(f"distcollect-logs/{name}")
    Path("distcollect-logs/20260303-080000-launcher").mkdir()
    for words in ([], ["--log-dir=~/distcollect-logs"], ["~/distcollect-logs/"]):
        assert "a-20260302-080000-new" in show(capsys, *words)
    assert "older" in show(capsys, "distcollect-logs/20260228-080000-older/status.json")


def test_returns_that_are_not_finite(capsys):
    write_run(returns=[math.nan, 4.0, math.inf])
    assert json.loads(show(capsys, RUN, "--json"))["episode_returns"] == [None, 4, None]
    assert "mean 4, from 4 to 4, and 2 NaN or infinite" in show(capsys, RUN)


def test_text_from_a_node_stays_text(capsys):
    text = "[/b]\x1b[2J\r\n\x9b\u202e:x:"
    rows = [node(0, host=text, job_id=text, log=text, state=text), node(1, queue_reason=text)]
    write_run(nodes=rows, state="failed", failure=text, host=text, events=[Entry(time=0, kind="loss", text=text)])
    for out in (show(capsys, RUN), show(capsys, RUN, "--json"), "\n".join(on_a_terminal(height=99))):
        assert out.replace("\n", "").isascii() and out.replace("\n", "").isprintable()
    assert show(capsys, RUN).count(r"[/b]\x1b[2J") == 9


@pytest.mark.parametrize("log", ["48123456_{}_0_log.out", "node-{}.log"])
def test_64_nodes_fit_80_columns_and_a_short_screen_keeps_those_in_trouble(log):
    write_run(nodes=[node(i, log=f"/{RUN}/{log.format(i)}", state="running" if i < 63 else "lost") for i in range(64)])
    rows = [line.split() for line in on_a_terminal(height=99) if "rack12" in line]
    assert [row[2:4] for row in rows] == [[f"gpu-a100-rack12-n{i:03}", f"48123456_{i}"] for i in range(64)]
    lines = on_a_terminal(height=24)
    assert len(lines) <= 24 and ["63", "lost"] in [line.split()[:2] for line in lines]


def test_what_the_workers_are_busy_with(capsys):
    busy = [{"env": 50.0, "policy": 20.0, "packing": 2.0}, {"env": 100.0, "policy": 20.0, "packing": 8.0}]
    write_run(nodes=[node(number, busy_seconds=each) for number, each in enumerate(busy)])
    out = show(capsys, RUN)
    assert "busy 75% with envs, 20% with the policy, 5% with packing" in out
    assert [line.split()[-1] for line in out.splitlines() if "rack12" in line] == ["50s/20s/2s", "1m40s/20s/8s"]


def test_bad_files_get_one_line(capsys):
    assert "there is no folder" in refusal(capsys)
    Path("empty").mkdir()
    assert "no run has written a status.json" in refusal(capsys, "empty")
    assert "cannot read" in refusal(capsys, "empty/status.json")
    write_run()
    file = Path(RUN, "status.json")
    good = file.read_text()
    wrong_values = [good.replace("7500.0", value) for value in ('"soon"', "NaN", "[]")]
    for damaged in ["", good[:200], "[]", "{}", "\0\xff", good.replace('"nodes"', '"knots"'), *wrong_values]:
        file.write_text(damaged)
        assert "is damaged" in refusal(capsys, RUN)
    file.write_text('{"format_version": 2}')
    assert "has format 2" in refusal(capsys, RUN)


def test_watch_outlasts_a_missing_file_and_ends_with_the_run(capsys, monkeypatch):
    write_run()
    steps = iter([Path(RUN, "status.json").unlink, write_run, lambda: write_run(state="finished")])
    monkeypatch.setattr(time, "sleep", lambda seconds: next(steps)())
    lines = show(capsys, RUN, "--watch", "--json").splitlines()
    assert [json.loads(line)["run"]["state"] for line in lines] == ["alive", "alive", "finished"]


def test_ctrl_c_ends_watch_quietly(capsys, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    write_run()
    monkeypatch.setattr(time, "sleep", interrupt)
    assert "alive" in show(capsys, RUN, "--watch")


def test_the_plot_of_a_week():
    frames = itertools.accumulate(86400 * rate for rate in [0, 10, 10, 4, 0, 20, 10, 10])
    history = [
        Sample(
            time=86400 * day,
            frames=total,
            collecting_seconds=86400 * (day - (day == 4)),
            policy_lag=day % 2,
            mean_return=day,
            faults=2 * (day == 3),
        )
        for day, total in enumerate(frames)
    ]
    write_run(state="finished", started_at=0, written_at=7 * 86400, history=history)
    rate, lag, returns = status_plot.draw(read()).axes
    assert rate.lines[0].get_xydata().tolist() == [[0, 10], [1, 10], [2, 10], [3, 4], [5, 10], [6, 10], [7, 10]]
    assert list(lag.lines[0].get_ydata()) == [1, 0, 1, 0, 1, 0, 1]
    assert list(returns.lines[0].get_ydata()) == [1, 2, 3, 4, 5, 6, 7] and "days" in returns.get_xlabel()
    assert [line[0][0] for line in rate.collections[0].get_segments()] == [3]


@pytest.mark.parametrize(
    ("totals", "rates"),
    [
        pytest.param([(300, 3), (600, 6), (625, 6.01)], [100, 100, 325 / 3.01], id="at the end of the run"),
        pytest.param([(300, 3), (350, 3.5), (400, 3.51), (700, 6.51)], [400 / 3.51] * 2 + [100], id="in the middle"),
    ],
)
def test_a_burst_of_batches_just_after_a_sample_is_no_spike_in_the_plot(totals, rates):
    history = [
        Sample(time=3 * number, frames=frames, collecting_seconds=seconds, policy_lag=0, mean_return=None, faults=0)
        for number, (frames, seconds) in enumerate(totals, start=1)
    ]
    write_run(state="finished", started_at=0, written_at=history[-1].time, history=history)
    rate = status_plot.draw(read()).axes[0]
    assert list(rate.lines[0].get_ydata()) == pytest.approx(rates)


def test_a_plot_without_matplotlib_names_the_install_command(capsys, monkeypatch):
    write_run()
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in refusal(capsys, RUN, "--plot", "run.png")


def test_the_ranks_of_a_run_are_shown_together(capsys):
    def run(rank):
        with collector("dist-sync", [Count] * (1 + rank), frames=6 // (1 + rank), batches=4, **world()) as running:
            list(running)
        return running.run_dir

    folders = on_ranks(2, run)
    capsys.readouterr()
    out = show(capsys, "--plot", "run.png")
    assert "24 of 24 (100%)" in out and "1: finished, process" in out and all(each.name in out for each in folders)
    assert re.findall(r"(?m)^ +(\d) +(\d) +stopped", out) == [("0", "0"), ("1", "0"), ("1", "1")]
    shown = json.loads(show(capsys, str(folders[1]), "--json"))
    assert (shown["frames"], shown["episodes"], shown["episode_returns"]) == (24, 8, [3] * 8)
    assert [(each["rank"], each["frames"]) for each in shown["nodes"]] == [(0, 12), (1, 6), (1, 6)]
    assert shown["frames_per_second"] == sum(each["frames_per_second"] for each in shown["ranks"])

    shutil.rmtree(folders[0])
    assert "0: its folder cannot be read" in show(capsys)


def test_a_run_of_ranks_has_the_first_failure_or_else_its_silent_rank(capsys):
    names = [f"{RUN}{rank}" for rank in range(3)]
    common = {"rank_dirs": [Path(name).name for name in names]}
    write_run(names[0], rank=0, **common, events=[Entry(time=time.time(), kind="loss", text="node 1 was lost")])
    write_run(names[1], rank=1, **common, recent=None)
    write_run(names[2], rank=2, **common, age=1e6)
    out = show(capsys, names[0])
    assert re.search(r"state +silent", out) and "4,800 frames/s lately" in out and "rank 0: node 1 was lost" in out
    write_run(names[0], rank=0, **common, state="failed", failure="WorkerError: rank 1 failed in next(): it broke")
    write_run(names[1], rank=1, **common, state="failed", failure="WorkerError: it broke")
    assert re.search(r"state +failed .*: on rank 1, WorkerError: it broke", show(capsys, names[2]))
