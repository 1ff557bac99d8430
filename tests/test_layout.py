"""Imports point one way, between folders and between files, and the state machines are pure."""

import ast
import graphlib
import re

from tests.helpers import ROOT

PACKAGE = ROOT / "distcollect"
#: A folder may import only from those after it.
FOLDERS = [
    *("cli", "export", "collectors", "learner", "batches", "arguments", "report", "node", "supervise", "launch"),
    *("worker", "datasets", "transport", "envs", "loop", "policy", "data", "shipping", "process", "util", "compat"),
]


def imports(path):
    """Those inside functions and under `TYPE_CHECKING` count too."""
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


def test_the_manual_lists_the_folders_in_this_order():
    assert re.findall(r"(?m)^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text()) == FOLDERS


def test_imports_point_down():
    upward = set()
    for place, folder in enumerate(FOLDERS):
        for path in (PACKAGE / folder).rglob("*.py"):
            for name in imports(path):
                package, _, rest = name.partition(".")
                target = rest.partition(".")[0]
                # The command lies above the public names, which it uses as any script does.
                if package == "distcollect" and target not in FOLDERS[place:] and folder != "cli":
                    upward.add((str(path.relative_to(PACKAGE)), target))
    assert upward == set()


def test_no_file_imports_itself_through_others():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {
        module: {each for name in imports(path) for each in (name, name.rpartition(".")[0]) if each in modules}
        for module, path in modules.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == modules.keys()  # a circle would raise


def test_the_state_machines_do_no_input_or_output_and_read_no_clock():
    machines = ["supervise/supervisor.py", "supervise/hosts.py", "supervise/handover.py", "supervise/member.py"]
    for name in [
        *machines,
        "batches/scheduler.py",
        "batches/base.py",
        "batches/frames.py",
        "batches/episodes.py",
        "batches/data_set.py",
    ]:
        modules = {each.partition(".")[0] for each in imports(PACKAGE / name)}
        assert modules.isdisjoint({"os", "socket", "threading", "subprocess", "logging", "pathlib"}), name
        assert not any(call in (PACKAGE / name).read_text() for call in ("monotonic", "time.time", "sleep")), name
