"""The three-node SLURM cluster of `tests/slurm-lab`, from Python."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.helpers import PYTHON_PATH, ROOT, SYSTEM_PATH, started, until

SCRIPT = ROOT / "tests/slurm-lab"
NODES = [f"compute-node-with-long-name-{i}" for i in (1, 2, 3)]
#: The Debian suite whose SLURM the tests run on: trixie has 24.11, and forky 26.05.
SUITE = os.environ.get("SLURM_LAB_SUITE", "trixie")


class Lab:
    """A cluster. An empty `suite` is the machine's own SLURM with no accounting; `settings` go in slurm.conf."""

    def __init__(self, folder, suite, settings):
        self.environment = {
            "SLURM_LAB_SETTINGS": " ".join(settings),
            "SLURM_LAB_SUITE": suite,
            "SLURM_LAB_DIR": str(folder),
            "PATH": SYSTEM_PATH,
            "PYTHON": sys.executable,
            "PYTHONPATH": PYTHON_PATH,
        }

    @classmethod
    @contextlib.contextmanager
    def running(cls, suite=SUITE, settings=()):
        with tempfile.TemporaryDirectory(prefix="slurm-lab-") as folder:
            lab = cls(folder, suite, settings)
            lab.control("up")
            try:
                yield lab
            finally:
                lab.control("down")

    def _start(self, args, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return started([SCRIPT, *map(str, args)], env=os.environ | self.environment, **(streams | options))

    def control(self, *args, check=True, **options):
        with self._start(args, **options) as process:
            output = process.communicate()[0]
        assert not (check and process.returncode), output
        return output

    def start(self, *command, **options):
        """Run a command on the login host for the length of a `with` block."""
        return self._start(["exec", *command], **options)

    def run(self, *command, **options):
        return self.control("exec", *command, **options)

    def batch(self, *args, **options):
        """Run sbatch to the end, and return the job's output."""
        log = Path("batch.log").absolute()
        id = self.run("sbatch", "--parsable", f"--output={log}", *args, **options).strip()
        return self.finish(id, log)

    def finish(self, id, log):
        def ends():
            """How the job has ended, in each of its components."""
            time.sleep(0.3)
            states = set(self.run("squeue", "-h", "-t", "all", "-j", id, "-o", "%T").split())
            return states <= {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"} and states

        assert until(ends, 280) == {"COMPLETED"}, log.read_text()
        return log.read_text()

    def queue(self, *filters):
        """The ids of the jobs that have not ended."""
        time.sleep(0.2)  # tests poll this, and each look starts several programs
        return self.run("squeue", "-h", "-r", "-o", "%i", *filters).split()

    def task_counts(self, since):
        """The number of tasks in each step of the jobs after `since`, from accounting."""
        rows = self.run("sacct", "-nP", "-S", "now-1hour", "-o", "JobIDRaw,NTasks").split()
        steps = [re.fullmatch(r"(\d+)\.\d+\|(\d+)", row) for row in rows]
        return [int(step[2]) for step in steps if step and int(step[1]) > since]

    def newest_job(self):
        return max(map(int, self.run("squeue", "-h", "-t", "all", "-o", "%A").split()), default=0)

    def programs(self):
        """The processes in the cluster that run this project."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                inside = process.environ().get("SLURM_CONF", "").startswith(self.environment["SLURM_LAB_DIR"])
                found += [process] if inside and "distcollect" in " ".join(process.cmdline()) else []
        return found


def is_inside():
    """Whether this process runs on one of a cluster's hosts."""
    return (Path(os.environ.get("SLURM_CONF", "")).parent.parent / "slurm-lab.lock").exists()


def run(*command):
    """The output of a command on this host, which must be one of a cluster's."""
    assert is_inside()
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def jobs_named(name, columns="%i", states="PENDING,RUNNING"):
    return run("squeue", "-h", "-r", "-n", name, "-t", states, "-o", columns).splitlines()


def enter_lab(module):
    """Outside a cluster: start one, run `module` again on its login host, and exit. Inside: return."""
    if not is_inside():
        with Lab.running() as lab, lab.start(sys.executable, "-m", module, *sys.argv[1:], stdout=None) as process:
            code = process.wait()
        sys.exit(code)
