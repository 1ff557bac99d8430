"""A worker sees the settings of the user's modules as the script left them, and nothing else of their state."""

import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

import distcollect as dc
from tests.helpers import sampled
from tests.shipping.test_script_state import run_as_script

PROBE = """
import distcollect as dc
from tests.fakes import Count
from tests.helpers import collector

class Probe(Count):
    def look(self):
        return {seen}

plain = Probe().look()
running = collector({kind!r}, [{factory}], frames=2, **{options})
"""


@pytest.fixture
def run(monkeypatch):
    """Runs a script beside these modules. Its env's `look` gives the expression `seen`."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("site-packages").mkdir()
    monkeypatch.syspath_prepend(Path("site-packages").absolute())

    def run(script, seen, modules, *, kind="dist-sync", factory="Probe", **options):
        for name, source in modules.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(textwrap.dedent(source))
        probe = PROBE.format(seen=seen, kind=kind, factory=factory, options=options)
        return run_as_script(textwrap.dedent(script) + probe, monkeypatch)

    yield run
    for name in [name for name in sys.modules if name.split(".")[0] == "pack"]:
        del sys.modules[name]


PLACES = [
    ("dist-sync", "Probe", {}),
    ("dist-sync", "dc.ParallelEnv(1, Probe)", {}),
    ("in-process", "dc.ParallelEnv(1, Probe)", {}),
    ("multi-sync", "Probe", {}),
    ("dist-sync", "Probe", {"num_workers_per_collector": 2}),
]


@pytest.mark.parametrize(("kind", "factory", "options"), sampled(PLACES, quick=PLACES[:1]))
def test_a_setting_reaches_every_process_and_its_replacement(run, kind, factory, options):
    # Only the env's own process imports the module, so a worker has to pass on what it has not used.
    seen, modules = "__import__('my_config').LEVEL", {"my_config.py": "LEVEL = 1"}
    main = run("import my_config; my_config.LEVEL = 2", seen, modules, kind=kind, factory=factory, **options)
    expected = [2] * options.get("num_workers_per_collector", 1)
    with main.running as running:
        assert running.call_env("look") == expected
        if kind != "in-process":
            main.my_config.LEVEL = 3
            os.kill(running.stats()["nodes"][0]["pid"], signal.SIGKILL)
            while not running.stats()["restarts"] or len(results := running.call_env("look")) < len(expected):
                next(running)
            assert results == expected


CLASSES = """
import dataclasses, enum, typing

class Env:
    level: int = 1
    sizes = [1]
    class Inner:
        depth = 1
    def __init__(self, level=None):
        self.level = level or self.level

class Harder(Env):
    pass

class Unrelated:
    level = 0
    @classmethod
    def rise(cls):
        cls.level += 1

class Colour(enum.Enum):
    RED = 1

class Pair(typing.NamedTuple):
    left: int = 1

@dataclasses.dataclass(slots=True)
class Slotted:
    size: int = 1
"""
CHECKS = """
import cfg

def apply(name, value):
    if name in cfg.CONFIG:
        cfg.CONFIG[name] = value
    if cfg.LEVEL is None:
        cfg.LEVEL = value
"""
PATCHES = """
import functools
from pack import Env

original = Env.step

@functools.wraps(original)
def step(self):
    return original(self) + 10

Env.step = step

def describe(): pass
"""
DERIVES = "import cfg\nSIZE = cfg.LEVEL * 10\ndef level(): return cfg.LEVEL"
REGISTERS = (
    "import cfg\nassert {0!r} not in cfg.NAMES\ncfg.NAMES.append({0!r})\nclass Env: pass\ncfg.CLASSES[{0!r}] = Env"
)

OBJECTS = """
import argparse, dataclasses, os

@dataclasses.dataclass
class Env:
    level: int = 1

@dataclasses.dataclass
class Config:
    speed: int = 1
    size: int = 1
    pid: int = 0
    env: Env = dataclasses.field(default_factory=Env)

class Solver:
    is_ready = False
    def start(self):
        was_ready, self.is_ready = self.is_ready, True
        return was_ready

cfg, solver = Config(size=5, pid=os.getpid()), Solver()
args = argparse.Namespace(rate=1, goals=[1])
"""

#: The script, what the env looks at, the modules, and what a plain loop sees.
CASES = {
    "kinds of literal": (
        "import cfg; cfg.DT, cfg.W, cfg.B, cfg.ONE, cfg.SHAPE, cfg.FN = 0.5, 9, 'x', True, (2,), lambda: 4",
        "repr([cfg.DT, cfg.W, cfg.H, cfg.A, cfg.B, cfg.ONE, cfg.SHAPE, cfg.FN()])",
        {"cfg.py": "DT: float = 1 / 60\nW, H = 8, 6\nA = B = -1\nONE = 1\nSHAPE = (1,)\nFN = None"},
        "[0.5, 9, 6, -1, 'x', True, (2,), 4]",
    ),
    "edited in place": (
        "import cfg, user; cfg.CONFIG['env']['level'] = 2; del cfg.CONFIG['old']; cfg.GOALS.append(2)",
        "user.CONFIG, user.ENV, cfg.default(), user.CONFIG is cfg.CONFIG",
        {
            "cfg.py": "CONFIG = dict(env={'level': 1}, old=0)\nGOALS = [1]\ndef default(goals=GOALS): return goals",
            "user.py": "from cfg import CONFIG\nENV = CONFIG['env']",
        },
        ({"env": {"level": 2}}, {"level": 2}, [1, 2], True),
    ),
    "a container that is replaced": (
        "import cfg, user; cfg.GOALS = [2]; setattr(cfg, 'SIZES', [2])",
        "cfg.GOALS, cfg.default(), cfg.SIZES, user.SIZES",
        {
            "cfg.py": "GOALS = [1]\nSIZES = [1]\ndef default(goals=GOALS): return goals",
            "user.py": "from cfg import SIZES",
        },
        ([2], [1], [2], [1]),
    ),
    "class attributes": (
        "import cfg; cfg.Env.level = 2; cfg.Env.sizes.append(2); cfg.Env.Inner.depth = 3; cfg.Harder.level = 4",
        "cfg.Env().level, cfg.Env.sizes, cfg.Env.Inner.depth, cfg.Harder().level, cfg.Colour.RED.value, "
        "cfg.Pair().left, cfg.Slotted().size",
        {"cfg.py": CLASSES},
        (2, [1, 2], 3, 4, 1, 1, 1),
    ),
    "attributes of an object": (
        "import conf, user, threading; from conf import cfg as c; c.env.level = 2; conf.solver.log = threading.Lock()\n"
        "for pair in {'speed': 3, 'size': 1}.items(): setattr(c, *pair)\n"
        "vars(conf.args).update(rate=4); conf.args.goals.append(2)",
        "user.cfg.env.level, user.cfg.speed, user.cfg.size, vars(conf.args), "
        "user.cfg.pid == conf.os.getpid(), conf.solver.start()",
        {"conf.py": OBJECTS, "user.py": "from conf import cfg"},
        (2, 3, 1, {"rate": 4, "goals": [1, 2]}, True, False),
    ),
    "imported by name before and after": (
        "import cfg, early; setattr(cfg, 'LEVEL', 2); import late, star",
        "star.SIZE, late.LEVEL, late.SIZE, early.LEVEL, early.SIZE",
        {
            "cfg.py": "LEVEL = 1",
            "early.py": "from cfg import LEVEL\nSIZE = LEVEL * 10",
            "late.py": "from cfg import LEVEL\nSIZE = LEVEL * 10",
            "star.py": "from cfg import *\nSIZE = LEVEL * 10",
        },
        (20, 2, 20, 1, 10),
    ),
    "used on import before and after": (
        "import cfg as settings, early\nsettings.LEVEL = 2\nimport late",
        "late.SIZE, late.level(), early.SIZE, early.level()",
        {"cfg.py": "LEVEL = 1", "early.py": DERIVES, "late.py": DERIVES},
        (20, 2, 10, 2),
    ),
    "changed by a function of another module": (
        "import early, options; options.apply(2)",
        "early.SIZE, early.level()",
        {"cfg.py": "LEVEL = 1", "early.py": DERIVES, "options.py": "import cfg\ndef apply(level): cfg.LEVEL = level"},
        (10, 2),
    ),
    "checked by the function that changes it": (
        "import cfg, options; options.apply('level', 2)",
        "cfg.CONFIG, cfg.LEVEL",
        {"cfg.py": "CONFIG = {'level': 1}\nLEVEL = None", "options.py": CHECKS},
        ({"level": 2}, 2),
    ),
    "changed where it was imported to": (
        "import user; user.LEVEL = 2",
        "user.LEVEL, user.cfg.LEVEL",
        {"cfg.py": "LEVEL = 1", "user.py": "import cfg\nfrom cfg import LEVEL"},
        (2, 1),
    ),
    "a package": (
        "import pack\npack.cfg.LEVEL = 2\npack.SPEED = 3\nfrom pack import late",
        "late.SIZE, pack.LEVEL, pack.cfg.LEVEL, pack.SPEED, pack.cfg.SPEED, type(pack.__loader__).__name__",
        {
            "pack/__init__.py": "from .cfg import LEVEL, SPEED",
            "pack/cfg.py": "LEVEL = SPEED = 1\nif __name__ == '__main__':\n    LEVEL = 9",
            "pack/late.py": "from . import cfg\nSIZE = cfg.LEVEL * 10",
        },
        (20, 1, 2, 3, 1, "SourceFileLoader"),
    ),
    "a registry that others fill on import": (
        "import cfg, first, second",
        "second.Env is cfg.CLASSES['b'], first.Env is cfg.CLASSES['a'], cfg.NAMES",
        {"cfg.py": "NAMES = []\nCLASSES = {}", "first.py": REGISTERS.format("a"), "second.py": REGISTERS.format("b")},
        (True, True, ["a", "b"]),
    ),
    "changed again by the env": (
        "import cfg, early; early.level(); cfg.LEVEL = 2",
        "setattr(cfg, 'LEVEL', 5), __import__('early').SIZE, cfg.LEVEL",
        {"cfg.py": "LEVEL = 1", "early.py": DERIVES},
        (None, 10, 5),
    ),
    "a library's setting that the script names": (
        "import pack.limits; pack.limits.FPS = 2",
        "pack.limits.FPS, pack.early.FPS",
        {
            "site-packages/pack/__init__.py": "from . import limits, early",
            "site-packages/pack/limits.py": "FPS = 1",
            "site-packages/pack/early.py": "from .limits import FPS",
        },
        (2, 1),
    ),
    "a function that the script replaces": (
        "import cfg; cfg.reward = lambda: 2",
        "cfg.step()",
        {"cfg.py": "def reward(): return 1\ndef step(): return reward()"},
        2,
    ),
    "a patch by a module that the script also uses": (
        "import pack, patches; patches.describe()",
        "pack.Env().step()",
        {"site-packages/pack.py": "class Env:\n    def step(self): return 1", "patches.py": PATCHES},
        11,
    ),
    "a patch by a function": (
        "import pack, patches; patches.install()",
        "pack.Env().step()",
        {
            "site-packages/pack.py": "class Env:\n    def step(self): return 1",
            "patches.py": PATCHES.replace("Env.step = step", "def install(): Env.step = step"),
        },
        11,
    ),
    "a patch by a module that is imported for that alone": (
        "import pack, patches",
        "pack.Env().step()",
        {"site-packages/pack.py": "class Env:\n    def step(self): return 1", "patches.py": PATCHES},
        11,
    ),
    "a local variable of the same name": (
        "import cfg; cfg.GOALS.append(2)",
        "cfg.GOALS",
        {"cfg.py": "GOALS = [1]\ndef others():\n    GOALS = []\n    GOALS.append(0)"},
        [1, 2],
    ),
}


@pytest.mark.parametrize("name", sampled(list(CASES), quick=list(CASES)[::3]))
def test_a_worker_sees_what_a_plain_loop_does(run, name):
    script, seen, modules, expected = CASES[name]
    main = run(script, seen, modules)
    with main.running as running:
        assert running.call_env("look") == [main.plain] == [expected]


STATE = """
import os, threading

PID = os.getpid()
_ready = False
_cache = {}
_handles = []

class Base:
    made = 0
    locks = {}

class Solver(Base):
    def __init__(self):
        Base.made += 1
        self.locks.setdefault(os.getpid(), threading.Lock())

def start():
    global _ready
    was_ready, _ready = _ready, True
    _cache[os.getpid()] = Solver()
    handles = _handles
    handles.append(threading.Lock())
    return was_ready, len(_cache), len(_handles), Base.made, len(Base.locks), PID == os.getpid()
"""
CONNECTS = """
import os, shared

def connect():
    if shared.OWNER is None:
        shared.OWNER = os.getpid()
    return shared.OWNER == os.getpid()
"""


def test_a_modules_own_state_stays_the_nodes(run):
    modules = {"sim.py": STATE, "shared.py": "OWNER = None", "client.py": CONNECTS}
    main = run("import sim, client", "sim.start(), client.connect()", modules)
    with main.running as running:
        assert running.call_env("look") == [main.plain] == [((False, 1, 1, 1, 1, True), True)]


def test_a_module_that_the_worker_does_not_need_is_not_imported_and_may_hold_anything(run):
    modules = {"logs.py": "WRITER = None\nwith open('imports', 'a') as file: file.write('x')"}
    with run("import logs, threading; logs.WRITER = threading.Lock()", "0", modules).running as running:
        assert running.call_env("look") == [0]
    assert Path("imports").read_text() == "x"


@pytest.mark.parametrize("imports", ["cfg", "cfg, plugin"])
def test_a_setting_that_cannot_be_sent_is_named(run, imports):
    modules = {"cfg.py": "LOCK = None", "plugin.py": "import cfg"}
    with (
        pytest.raises(dc.WorkerError, match=r"cfg\.LOCK.* cannot be sent .*lock"),
        run(f"import {imports}, threading; cfg.LOCK = threading.Lock()", "cfg.LOCK", modules).running as running,
    ):
        next(running)


def test_what_an_installed_library_changes_in_itself_stays_the_nodes(run):
    modules = {
        "site-packages/pack/__init__.py": "from . import state\ndef start(): state.READY = True",
        "site-packages/pack/state.py": "READY = False\nLEVEL = 1",
    }
    main = run("import pack; pack.start(); pack.state.LEVEL = 2", "pack.state.READY, pack.state.LEVEL", modules)
    with main.running as running:
        assert running.call_env("look") == [(False, 2)]
