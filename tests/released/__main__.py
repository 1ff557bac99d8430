"""Runs the released version's tests and examples against this tree: `python -m tests.released [pytest's arguments]`.

They are taken from git, and only their private imports are adapted. Paths in the arguments are those of the release.
Its cluster tests run only if an argument names `tests/cluster`.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = "6bb451f"
TAKEN = ["tests", "examples", "launchers", "docs", "README.md", "pyproject.toml"]
LINKED = ["distcollect", "setup.cfg"]

#: By file: each private import, and what takes its place. One that only the tests of `PRIVATE` use is dropped.
IMPORTS = {
    "tests/conftest.py": {"from distcollect import forkserver": "from distcollect.util import forkserver"},
    "tests/envs/test_libraries.py": {
        "from distcollect.seeding import spawn_seeds": "from distcollect.util.seeding import spawn_seeds"
    },
    "tests/test_cli.py": {"from distcollect.errors import summary": ""},
    "tests/cluster/scenarios.py": {"from distcollect.launch import slurm": ""},
    "tests/collectors/test_faults.py": {
        "from distcollect import waiting": "",
        "from distcollect.launch.local import LocalLauncher": "",
        "from distcollect.transport.group import GlooLink": "",
    },
    "tests/transport/test_strangers.py": {
        "from distcollect import memory": "",
        "from distcollect.transport import door, messages": "",
        "from distcollect.transport.control import Control, TooLarge": "",
    },
}

#: By file: the tests that need a private name, or None if all of them do.
PRIVATE = {
    "tests/test_scheduler.py": None,
    "tests/rollout/test_fragment.py": None,
    "tests/launch/test_parameters.py": None,
    "tests/launch/test_slurm.py": None,
    "tests/test_gpu.py": ["test_nccl"],
    "tests/cluster/test_launchers.py": ["test_addresses"],
    "tests/test_cli.py": ["test_the_default_batch_size_fits_the_total", "test_a_nested_error_is_summarised"],
    "tests/collectors/test_faults.py": [
        "test_a_long_wait_says_what_it_waits_for",
        "test_a_parallel_env_names_the_env_that_it_waits_for",
        "test_a_link_that_stalls_while_heartbeats_go_on",
        "test_refused_replacements_and_time_limits_do_not_spend_restarts",
    ],
    "tests/transport/test_strangers.py": [
        "test_strangers_are_dropped_unread_and_delay_nobody",
        "test_a_node_does_not_trust_a_learner_without_the_secret",
        "test_an_old_copy_of_a_node_is_turned_away",
        "test_another_protocol_version_is_refused_by_name",
        "test_a_length_is_checked_before_memory_is_allocated",
        "test_local_runs_listen_on_loopback_and_keep_the_secret",
        "test_shared_memory_that_does_not_fit_is_an_error",
    ],
}

#: This one holds the released manual against today's public names, so any new name fails it.
OF_THE_OLD_MANUAL = "tests/test_docs.py::test_the_reference_has_every_public_name"

#: Tests of public names that no longer pass, by id, each with the wrong result that it expected.
CORRECTED = {
    "tests/collectors/test_arguments.py::test_without_slurm_the_default_launcher_says_so_once_and_runs_locally": (
        "a run's folder holds only the nodes' logs; it now has status.json too"
    ),
    "tests/rollout/test_actor.py::test_awkward_policies_are_copied_or_refused": (
        "the in-process collector refuses a policy that holds a lock; it now shares the lock"
    ),
    "tests/envs/test_libraries.py::test_jumanji": (
        "random actions end games of Snake within a few steps, by illegal moves; they now keep to the action mask"
    ),
    "tests/envs/test_check.py::test_a_missing_extra_gives_the_install_command[dm_control.suite-dm_control-<lambda>]": (
        "the error names the extra `dm_control`, for which pip 23.2 installs nothing; it now names `dm-control`"
    ),
    "tests/cluster/test_launchers.py::test_a_node_is_replaced_before_its_time_limit": (
        "a node is replaced only after SLURM's warning, while training stalls; its successor now takes over before it"
    ),
}


def unpack(folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, *TAKEN], capture_output=True)
    if archive.returncode:
        sys.exit(f"git cannot read commit {RELEASE}; a shallow clone needs `git fetch --unshallow`: {archive.stderr}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for name in LINKED:
        (folder / name).symlink_to(ROOT / name)
    for name, imports in IMPORTS.items():
        lines = (folder / name).read_text().splitlines()
        assert imports.keys() <= set(lines), name
        (folder / name).write_text("".join(f"{imports.get(line, line)}\n" for line in lines))


def selection(arguments):
    options = [f"--deselect={test}" for test in (*CORRECTED, OF_THE_OLD_MANUAL)]
    for name, tests in PRIVATE.items():
        options += [f"--ignore={name}"] if tests is None else [f"--deselect={name}::{test}" for test in tests]
    if not any(argument.startswith("tests/cluster") for argument in arguments):
        options += ["--ignore=tests/cluster", "--numprocesses=2", "--dist=worksteal"]
    return options


def main(arguments):
    with tempfile.TemporaryDirectory(prefix="distcollect-released-") as folder:
        unpack(Path(folder))
        command = [sys.executable, "-m", "pytest", *selection(arguments), *arguments]
        return subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
