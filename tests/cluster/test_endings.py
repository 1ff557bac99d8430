"""What a node's job leaves behind. The learner is this file too: python -m tests.cluster.test_endings"""

import logging
import os
import signal
import sys
import time
from pathlib import Path

import pytest

import distcollect as dc
from tests.cluster.scenarios import run
from tests.helpers import alive, collector, until, values
from tests.node.test_endings import Solves, videos

pytestmark = pytest.mark.full


class FilmsAndSolves(Solves):
    def close(self):
        time.sleep(2.5)  # the lab's KillWait is 5 s
        Path(f"video-{os.getpid()}").write_text("kept")


def end_a_node_in_each_way(workers):
    factory = FilmsAndSolves if workers == 1 else dc.ParallelEnv(1, FilmsAndSolves)
    options = {"launcher": "submitit", "num_workers_per_collector": workers}
    with collector("dist-sync", [factory], frames=3 * workers, **options) as running:
        for end in ("retires", "is cancelled", "is killed"):
            assert values(next(running), "observation") == [1, 2, 3] * workers
            envs = until(lambda: len(pids := running.call_env("pid")) == workers and set(pids))
            solvers, [node] = sum(running.call_env("solvers"), ()), running.stats()["nodes"]
            if end == "is cancelled":
                run("scancel", node["job_id"])
            else:
                os.kill(node["pid"], signal.SIGUSR2 if end == "retires" else signal.SIGKILL)
            until(lambda pids=(*envs, *solvers): not any(map(alive, pids)), 40)
            assert end == "is killed" or envs <= videos(), end
    print("all ended")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_node_that_retires_or_is_cancelled_closes_its_envs_and_no_solver_outlives_it(lab, workers):
    assert "all ended" in lab.run(sys.executable, "-m", __name__, workers)


if __name__ == "__main__":
    logging.basicConfig()
    end_a_node_in_each_way(int(sys.argv[1]))
