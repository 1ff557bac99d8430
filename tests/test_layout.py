"""Imports point one way, and private names of other libraries are used in one file."""

import ast

from tests.helpers import ROOT

PACKAGE = ROOT / "distcollect"
#: A folder may import only from those after it.
FOLDERS = [
    "cli",
    "collectors",
    "learner",
    "supervise",
    "launch",
    "transport",
    "worker",
    "envs",
    "policy",
    "data",
    "util",
]
#: `EnvBase.rollout` is a method of every env, and runs the workers' loop.
EXCEPTIONS = {("envs/base.py", "worker")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_module_is_in_a_folder_that_has_tests():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__"}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(FOLDERS)
    assert [folder for folder in FOLDERS if not any((ROOT / "tests" / folder).glob("test_*.py"))] == []


def test_imports_point_down():
    upward = set()
    for place, folder in enumerate(FOLDERS):
        for path in (PACKAGE / folder).rglob("*.py"):
            for name in imports(path):
                package, _, rest = name.partition(".")
                target = rest.partition(".")[0]
                # The command is a user like any other, and so may import the public names.
                if package == "distcollect" and target not in FOLDERS[place:] and folder != "cli":
                    upward.add((str(path.relative_to(PACKAGE)), target))
    assert upward == EXCEPTIONS


def test_the_state_machines_do_no_input_or_output_and_read_no_clock():
    machines = ["supervise/supervisor.py", "supervise/hosts.py", "supervise/handover.py", "supervise/member.py"]
    for name in [*machines, "batches/scheduler.py", "batches/dispatcher.py"]:
        modules = {each.partition(".")[0] for each in imports(PACKAGE / name)}
        assert modules.isdisjoint({"os", "socket", "threading", "subprocess", "logging", "pathlib"}), name
        assert not any(call in (PACKAGE / name).read_text() for call in ("monotonic", "time.time", "sleep")), name
