"""Meta-World's scripted experts play its tasks, into a data set. Run it again to go on after any interruption.

It needs `pip install ".[metaworld]"`, in an environment of its own, since Meta-World pins an older MuJoCo.
"""

import argparse
import subprocess
import sys

import gymnasium
import torch
from metaworld.policies import ENV_POLICY_MAP

import distcollect


def make_env(name):
    """A reset's seed chooses among the 50 goals that this seed draws."""
    return gymnasium.make("metaworld:Meta-World/MT1", env_name=name, seed=0, terminate_on_success=True)


def expert(td):
    observation = td["observation"].numpy().copy()  # some experts write in it
    td["action"] = torch.from_numpy(ENV_POLICY_MAP[td["name"]]().get_action(observation)).clamp(-1, 1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="metaworld-experts")
parser.add_argument("--names", nargs="+", metavar="NAME", choices=ENV_POLICY_MAP, default=list(ENV_POLICY_MAP))
parser.add_argument("--episodes", type=int, default=10, help="for each name")
parser.add_argument("--num_nodes", "--num-nodes", type=int, default=2)
parser.add_argument("--launcher", default="mp")
distcollect.add_slurm_argument(parser)
args = parser.parse_args()

# With ids, a later run may add names or episodes. The expert is told the "name", and the factory its "env_kwargs".
tasks = [
    {"id": f"{name}/{seed}", "seed": seed, "name": name, "env_kwargs": {"name": name}}
    for name in args.names
    for seed in range(args.episodes)
]
distcollect.record(
    [make_env] * args.num_nodes,
    expert,
    tasks=tasks,
    output=args.output,
    min_nodes=1,  # start while the others wait in the queue
    launcher=args.launcher,
    slurm_kwargs=args.slurm_kwargs,
)
report = ["report", "--column", "last_success", "--by", "name", "--", args.output]
subprocess.run([sys.executable, "-m", "distcollect", *report], check=True)
