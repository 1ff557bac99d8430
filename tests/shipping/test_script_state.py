"""A worker sees what the script saw when it made the collector."""

import logging
import os
import signal
import sys
from pathlib import Path

import gymnasium
import pytest
import torch

import distcollect as dc
from distcollect.shipping.settings import TorchSettings
from tests.fakes import Count
from tests.helpers import collect, collector, python, sampled, values


class Looks(Count):
    def look(self):
        logging.info("looked around")
        logging.getLogger("quiet").warning("said too much")
        return {
            "file": Path("level.txt").read_text(),
            "variable": os.environ.get("LEVEL"),
            "argv": list(sys.argv),
            "dtype": torch.get_default_dtype(),
            "precision": torch.get_float32_matmul_precision(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
            "device": torch.empty(0).device.type,
        }


@pytest.fixture
def _torch_settings():
    before = TorchSettings.capture()
    yield
    before.apply()


@pytest.mark.usefixtures("_torch_settings")
@pytest.mark.parametrize(("workers", "is_parallel"), sampled([(1, False), (2, False), (1, True)], quick=[(1, False)]))
def test_a_node_and_its_replacement_start_from_what_the_constructor_saw(workers, is_parallel, monkeypatch, caplog):
    Path("level.txt").write_text("one")
    monkeypatch.setenv("LEVEL", "1")
    monkeypatch.setattr(sys, "argv", ["train.py", "--level", "1"])
    caplog.set_level(logging.ERROR, "quiet")
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(caplog.handler, "formatter", logging.Formatter("<%(levelname)s> %(message)s"))
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.set_deterministic_debug_mode("error")
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
    expected = Looks().look()
    factory = dc.ParallelEnv(1, Looks) if is_parallel else Looks
    with collector("dist-sync", [factory], frames=2, num_workers_per_collector=workers) as running:
        Path("elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        monkeypatch.setenv("LEVEL", "2")
        sys.argv.clear()
        torch.set_default_dtype(torch.float32)
        assert running.call_env("look") == [expected] * workers
        [node] = running.stats()["nodes"]
        os.kill(node["pid"], signal.SIGKILL)
        while not running.stats()["restarts"] or len(seen := running.call_env("look")) < workers:
            next(running)
        assert seen == [expected] * workers
    log = Path(node["log"]).read_text()
    assert log.count("<INFO> looked around") >= 2 * workers and "said too much" not in log


@pytest.mark.usefixtures("_torch_settings")
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch is older than 2.9")
def test_torchs_newer_precision_switches_travel():
    class Precise(Count):
        def precision(self):
            return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = Precise().precision()
    matmul.fp32_precision, conv.fp32_precision = "tf32", "ieee"
    try:
        with collector("multi-sync", [Precise], frames=2) as running:
            assert running.call_env("precision") == [("tf32", "ieee")]
    finally:
        matmul.fp32_precision, conv.fp32_precision = before


def run_as_script(source, monkeypatch):
    """Run `source` as the main script, but in this process, whose fork server is warm."""
    path = Path("script.py").absolute()
    path.write_text(source)
    main = type(sys)("__main__")
    main.__file__ = str(path)
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setitem(sys.modules, "__main__", main)
    try:
        exec(compile(source, path, "exec"), vars(main))
    finally:
        for file in path.parent.glob("*.py"):
            sys.modules.pop(file.stem, None)
    return main


OWN_POOL = """
import multiprocessing, pickle
import numpy as np
import distcollect as dc
from tests.fakes import Count
from tests.helpers import collect, python

def triple(number):
    return 3 * number

class Record:
    def __init__(self, number):
        self.number = number

class Delegates(Count):
    def __init__(self):
        super().__init__()
        self.pool = multiprocessing.get_context({method!r}).Pool(1)

    def observe(self):
        record = pickle.loads(pickle.dumps(Record(self.pool.apply_async(triple, [self.count]).get(200))))
        return np.array([record.number], np.float32)

    def close(self):
        self.pool.terminate()

if __name__ == "__main__":
    [batch] = collect({kind!r}, [{factory}], frames=3)
"""
POOL_CASES = [
    ("in-process", "Delegates", "fork"),
    ("dist-sync", "Delegates", "fork"),
    ("dist-sync", "dc.ParallelEnv(1, Delegates)", "fork"),
    ("dist-sync", "Delegates", "spawn"),
]


@pytest.mark.parametrize(("kind", "factory", "method"), sampled(POOL_CASES, quick=POOL_CASES[1:2]))
def test_an_env_can_pickle_the_main_scripts_functions_and_classes(kind, factory, method, monkeypatch):
    main = run_as_script(OWN_POOL.format(kind=kind, factory=factory, method=method), monkeypatch)
    assert values(main.batch, "observation") == [3, 6, 9]


PLUGINS = """
import distcollect as dc
import lengths, plugin, chatty
from tests.fakes import Count
from tests.helpers import collect, python

chatty.say()
[batch] = collect("dist-sync", [{factory}], frames=4)
"""


@pytest.mark.parametrize(
    "factory",
    sampled(
        cases := ["lambda: Count(lengths.TABLE['short'])", "dc.ParallelEnv(1, lambda: Count(lengths.TABLE['short']))"],
        quick=cases[:1],
    ),
)
def test_a_module_that_is_imported_for_its_effect_is_imported_by_workers_and_no_other(factory, monkeypatch):
    Path("lengths.py").write_text("TABLE = {'short': 3}")
    Path("plugin.py").write_text("import lengths; lengths.TABLE['short'] = 2")
    Path("chatty.py").write_text("with open('imports', 'a') as file: file.write('x')\ndef say(): pass")
    assert values(run_as_script(PLUGINS.format(factory=factory), monkeypatch).batch, "observation") == [1, 2, 1, 2]
    assert Path("imports").read_text() == "x"


def test_a_package_that_registers_its_envs_does_not_undo_the_scripts_variant(monkeypatch, caplog):
    Path("counters.py").write_text(
        "import gymnasium\nfrom tests.fakes import Count\ngymnasium.register('Counter-v0', 'counters:Count')"
    )
    monkeypatch.syspath_prepend(".")
    variant = gymnasium.envs.registration.EnvSpec("Counter-v0", "counters:Count", kwargs={"length": 2})
    monkeypatch.setitem(gymnasium.registry, "Counter-v0", variant)
    [batch] = collect("dist-sync", [dc.SerialEnv(2, lambda: gymnasium.make("Counter-v0"))], frames=6)
    assert values(batch, "observation") == [1, 2, 1] * 2
    assert "Overriding" not in caplog.text


@pytest.mark.full
@pytest.mark.parametrize(("package", "name"), [("ale_py", "ALE/Pong-v5"), ("minigrid", "MiniGrid-Empty-5x5-v0")])
def test_envs_that_a_third_partys_import_registers_collect_as_in_process(package, name, caplog):
    gymnasium.register_envs(pytest.importorskip(package))
    [here], [there] = (
        collect(kind, [lambda: gymnasium.make(name)], frames=5, seed=0) for kind in ("in-process", "dist-sync")
    )
    key = "image" if package == "minigrid" else next(key for key in ("observation", "pixels") if key in here)
    assert here[key].any() and torch.equal(here["next", key], there[0]["next", key])
    assert "Overriding" not in caplog.text


SPAWNS_ITS_LEARNER = """
import torch
import distcollect as dc
from tests.fakes import Count

class Doubles(torch.nn.Module):
    def forward(self, observation):
        return 2 * observation

def make_env():
    return Count()

def learn(rank):
    with dc.MultiSyncDataCollector([make_env], Doubles(), frames_per_batch=3) as collector:
        print(next(collector)["action"].flatten().tolist())

if __name__ == "__main__":
    torch.multiprocessing.spawn(learn)
"""


@pytest.mark.full
def test_a_learner_that_multiprocessing_has_spawned_sends_the_scripts_own_code():
    Path("script.py").write_text(SPAWNS_ITS_LEARNER)
    assert python("script.py").stdout == "[2.0, 4.0, 6.0]\n"
