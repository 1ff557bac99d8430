import json
import math
from pathlib import Path

import pytest

import distcollect as dc
from distcollect import cli
from distcollect.datasets import means
from tests.dataset_fakes import Fated, give_fates, record

SCORES = [1, 2, 4, 9, 3, 3, 5, 5, 0, 0]


def summarize(episode):
    place = int(episode["collector", "task_id"][0])
    return {"score": SCORES[place], "success": place < 3, "odd": [math.inf, None][place % 2]}


def record_ten(**options):
    given = [{"seed": seed, "options": {"room": "$a\x1b[2J$" if seed < 4 else "b"}} for seed in range(10)]
    return record(Fated, tasks=given, summarize=summarize, max_restarts=0, **options)


def report(capsys, *flags, code=0):
    capsys.readouterr()
    assert cli.main(["report", "out", *flags]) == code
    return capsys.readouterr()[code]


def test_means_and_intervals_are_the_textbooks(capsys):
    record_ten()
    found = json.loads(report(capsys, "--by", "room", "--json"))
    assert found["complete"] and found["tasks"] == {"total": 10, "finished": 10, "missing": 0, "failed": 0}
    assert found["by"] == "options.room" and [group["finished"] for group in found["groups"]] == [4, 6]
    figures = [
        [each[name] for name in ("mean", "low", "high")]
        for each in (found["means"]["success"], found["groups"][0]["means"]["score"])
    ]
    assert figures[0] == pytest.approx([0.3, 0.10779, 0.60322], abs=1e-5)
    assert figures[1] == pytest.approx([4, -1.66320, 9.66320], abs=1e-4)
    assert found["means"]["odd"] == {"count": 5, "mean": None, "low": None, "high": None, "is_flag": False}
    assert not {"task_id", "seed"} & found["means"].keys()

    lines = report(capsys, "--by", "room", "--column", "success", "--plot", "new/plot.png").splitlines()
    assert [line.split() for line in lines[3:]] == [
        ["success", "$a\\x1b[2J$", "4", "0.750", "0.301", "to", "0.954"],
        ["success", "b", "6", "0.000", "0.000", "to", "0.390"],
        ["success", "(all)", "10", "0.300", "0.108", "to", "0.603"],
    ]
    assert Path("new/plot.png").read_bytes().startswith(b"\x89PNG")
    assert report(capsys, "--plot", "all.png").startswith("Complete") and Path("all.png").exists()
    assert "--by must be one of" in report(capsys, "--by", "rom", code=1)
    assert "one column" in report(capsys, "--by", "room", "--by", "success", code=1)


@pytest.mark.parametrize(("degrees", "quantile"), {1: 12.7062, 2: 4.3027, 9: 2.2622, 120: 1.9799, 10**6: 1.96}.items())
def test_students_quantile_is_the_tables(degrees, quantile):
    assert means._student_quantile(degrees) == pytest.approx(quantile, abs=1e-4)


def test_an_incomplete_set_is_said_to_be_so_first(capsys):
    assert "there is no data set" in report(capsys, code=1)
    give_fates(dict.fromkeys(range(10), "raises"))
    with pytest.raises(dc.WorkerError):
        record_ten(nodes=1)
    assert report(capsys, "--by", "room").startswith("INCOMPLETE: 0 of 10 tasks are finished, 0 missing and 10 failed.")
    for seed in range(1, 10):
        Path(f"fate-{seed}").unlink()
    with pytest.raises(dc.WorkerError):
        record_ten()
    first, second, *_ = report(capsys).splitlines()
    assert first.startswith("INCOMPLETE: 9 of 10") and "Task 0 failed" in second and "ZeroDivisionError" in second
    found = json.loads(report(capsys, "--json"))
    assert not found["complete"] and found["means"]["score"]["mean"] == pytest.approx(31 / 9)

    assert cli.main(["status"]) == 0
    assert "9 of 10 finished (90%), 1 failed" in capsys.readouterr().out
