"""A small process that cancels a submitter's jobs when its input closes, which happens however the submitter ends.

It is run as a script and imports only the standard library, so that it costs a few megabytes and not torch's 300.
Each line of its input is a JSON object about one run of sbatch, and replaces earlier ones about the same script:

    {"script": path, "cluster": name or null, "id": null}       sbatch is running, or never answered
    {"script": path, "cluster": name or null, "id": "123"}      it made this job
    {"script": path, "refused": true}                           it made none
"""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import time
from typing import Any

_PAUSES = (0, 1, 2, 4, 8, 15, 30, 60)  # seconds before each attempt; a busy controller may accept a job that late


def listing_arguments() -> list[str]:
    """The arguments with which squeue lists this user's jobs for `id_in_listing`."""
    return ["--me", "--all", "--states=all", "--noheader", "--format=%F|%o"]


def id_in_listing(listing: str, script: str) -> str | None:
    """The id of the job, or job array, that was made from the batch script at this path."""
    rows = (line.partition("|") for line in listing.splitlines())
    return next((id for id, _, command in rows if command == script), None)


def _run(program: str, cluster: str | None, *arguments: str) -> str | None:
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _cancel(submission: dict[str, Any]) -> bool:
    cluster = submission["cluster"]
    id = submission["id"] or id_in_listing(_run("squeue", cluster, *listing_arguments()) or "", submission["script"])
    return id is not None and _run("scancel", cluster, "--quiet", id) is not None


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # SLURM sends a job's signals to all of its processes
    latest = {submission["script"]: submission for submission in map(json.loads, sys.stdin)}
    left = [submission for submission in reversed(latest.values()) if not submission.get("refused")]
    for pause in _PAUSES:
        if left:
            time.sleep(pause)
            left = [submission for submission in left if not _cancel(submission)]


if __name__ == "__main__":
    main()
