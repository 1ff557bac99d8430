"""Starts the first jobs of new nodes, under a site's limit on how many jobs may be in its queue."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from distcollect.launch.base import Job, TooManyJobs
from distcollect.util.errors import LaunchError, summary

log = logging.getLogger("distcollect")


def start_first_jobs(
    nodes: range, *, needed: int, start: Callable[[range], list[Job]], stop: Callable[[Job], object]
) -> tuple[list[Job], str]:
    """Jobs for as many of `nodes` as fit, in order, and why no more do. If it raises, it has left no job.

    Args:
        nodes: Their numbers.
        needed: With fewer jobs than this the run could not begin, which is a `LaunchError`.
        start: Starts a job for each of some nodes, or else none.
        stop: Ends a job.
    """
    jobs: list[Job] = []
    size, refusal = len(nodes), ""
    with contextlib.ExitStack() as on_failure:
        while size and (next_nodes := nodes[len(jobs) :][:size]):  # SLURM does not say how much room there is
            try:
                for job in start(next_nodes):
                    jobs.append(job)
                    on_failure.callback(stop, job)
            except TooManyJobs as error:
                size, refusal = len(next_nodes) // 2, summary(error)
        problem = f"only {len(jobs)} of {len(nodes)} nodes' jobs fit within the site's limit on submitted jobs"
        if len(jobs) < needed:
            raise LaunchError(
                f"{problem}: set min_nodes to start with fewer, or use launcher='srun' to run all nodes in the "
                f"learner's job. {refusal}",
                stage="job",
            )
        on_failure.pop_all()
    if len(jobs) < len(nodes):
        log.warning("%s, so the others are submitted when there is room. %s", problem, refusal)
    return jobs, refusal
