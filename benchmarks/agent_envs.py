"""Checks every env of mpe2 and of three PettingZoo families, and some of VMAS and Jumanji, against the env itself.

It collects from two nodes, replays their actions in a plain loop, and compares observations, rewards, flags and masks.
It needs the `agent-envs` extra. The tests run a few of these checks, on envs that install quickly.
"""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
import traceback
import warnings

import pettingzoo
from mpe2.all_modules import mpe_environments

import distcollect as dc
from distcollect.process import forkserver
from tests import test_interop_agents
from tests.envs.libs.plain_pettingzoo import ENVS, assert_no_random_move_is_illegal, assert_two_nodes_equal_a_plain_loop
from tests.helpers import ROOT, collect
from tests.loop.test_masks import assert_legal


def every_env_is_listed():
    registered = [*pettingzoo.aec_registry, *pettingzoo.parallel_registry]
    names = {name for name in registered if name.startswith(("classic", "sisl", "butterfly"))}
    names |= {name.replace("mpe/", "mpe2/") for name in mpe_environments}
    assert set(ENVS) == names, set(ENVS) ^ names


def equals_a_plain_loop(name):
    batch = assert_two_nodes_equal_a_plain_loop(name)
    return f"{batch.numel()} steps, {batch['next', 'done'].sum()} episodes"


def vmas_equals_its_own_rollout(scenario, **options):
    from torchrl.envs import VmasEnv

    class Seeded(VmasEnv):
        def set_seed(self, seed, static_seed=False):
            return super().set_seed(7)

    test_interop_agents.test_batches_equal_the_envs_own_rollout(
        lambda: Seeded(scenario, num_envs=3, max_steps=5, **options)
    )


def no_random_action_of_jumanji_is_illegal(name):
    options = {"num_rows": 4, "num_cols": 4} if name == "Snake-v1" else {}  # so that it soon traps itself
    [batch] = collect("in-process", lambda: dc.JumanjiEnv(name, batch_size=(20,), **options), frames=10_000, seed=0)
    mask, action = batch["action_mask"], batch["action"]
    if name == "Minesweeper-v0":  # one entry for each pair of row and column
        mask, action = mask.flatten(-2), action[..., 0] * mask.shape[-1] + action[..., 1]
    elif name == "Snake-v1":
        trapped = ~mask.any(-1)
        assert trapped.any() and batch["next", "terminated"][trapped].all()
        mask, action = mask[~trapped], action[~trapped]
    assert_legal(mask, action)
    assert batch["next", "done"].any()


def checks():
    found = {"every env is listed": every_env_is_listed}
    found |= {name: functools.partial(equals_a_plain_loop, name) for name in ENVS}
    for scenario, continuous in {"balance": True, "navigation": False, "simple_tag": True}.items():
        check = functools.partial(vmas_equals_its_own_rollout, scenario, continuous_actions=continuous)
        found[f"vmas/{scenario}"] = check
    for name in ("classic/tictactoe-v3", "classic/chess-v6"):
        found[f"legal/{name}"] = functools.partial(assert_no_random_move_is_illegal, name, moves=10_000)
    for name in ("Snake-v1", "Game2048-v1", "Minesweeper-v0", "Cleaner-v0"):
        found[f"legal/{name}"] = functools.partial(no_random_action_of_jumanji_is_illegal, name)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the checks whose names contain one of these")
    parts = parser.parse_args().only or [""]
    chosen = {name: check for name, check in checks().items() if any(part in name for part in parts)}
    warnings.filterwarnings("ignore", "the env gives no reward at the root")
    os.environ["MUJOCO_GL"] = "disable"  # or importing PettingZoo's dependencies looks for a display
    sys.path.insert(0, str(ROOT))
    failed = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(forkserver.Lease()):
        os.chdir(folder)  # for the nodes' logs
        for name, check in chosen.items():
            began = time.monotonic()
            try:
                print(f"ok    {name} ({check() or 'passed'}, {time.monotonic() - began:.0f} s)", flush=True)
            except Exception:
                failed += 1
                print(f"FAIL  {name}\n{traceback.format_exc()}", flush=True)
    print(f"{len(chosen) - failed} of {len(chosen)} checks passed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
