"""What a site's SLURM does to a job. Each test tries several scenarios in one process, to pay for its imports once."""

import re

import pytest

from tests.cluster.lab import Lab, scenario

pytestmark = pytest.mark.full


def run_scenarios(lab, *names):
    return lab.run(*scenario(*names, module="site_scenarios"))


def test_a_job_gets_what_was_asked_for(lab):
    run_scenarios(lab, "one_task", "accounts", "text_stays_text", "named_cluster", "avoided_hosts", "addresses")


def test_a_job_is_followed_through_the_queue(lab):
    output = run_scenarios(lab, "hopeless_jobs", "two_partitions", "job_limit", "unanswered_sbatch", "own_job")
    assert re.search(r"\(QOSMaxJobsPerUserLimit\): node \d\. .*min_nodes.*launcher='srun'", output), output


def test_a_strict_site():
    settings = [
        "MaxArraySize=0",
        "AccountingStorageEnforce=associations,limits,qos,wckeys",
        "TrackWCKey=yes",
        "SelectTypeParameters=CR_Core_Memory",
        "WaitTime=1",
    ]
    with Lab.running(settings=settings) as lab:
        run_scenarios(lab, "strict_site")
