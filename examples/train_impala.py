"""IMPALA with a recurrent policy, under DDP: torchrun --nproc-per-node 2 examples/train_impala.py

Each rank has nodes of its own, and together they are one run. Run it again, with any number of ranks, and it resumes
from its checkpoint. SIGUSR1 to any rank requeues its job.
"""

import argparse
import os
import statistics
from pathlib import Path

import gymnasium
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical
from tqdm import tqdm

from distcollect import DistributedDataCollector, GymEnv, RewardScaler, SerialEnv, add_slurm_argument

ENVS_PER_NODE, STEPS, WIDTH = 16, 16, 64
GAMMA, LEARNING_RATE, ENTROPY_BONUS = 0.99, 2e-3, 0.003


class Agent(nn.Module):
    in_keys = ("observation", "prev_reward")

    def __init__(self, inputs, actions):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.core = nn.GRUCell(WIDTH + 1, WIDTH)
        self.actor = nn.Linear(2 * WIDTH, actions)
        self.critic = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))

    def step(self, observation, prev_reward, memory):
        """The features of one step, and the memory after it."""
        encoded = self.encoder(observation.float())
        memory = self.core(torch.cat([encoded, prev_reward.clamp(-1, 1)], -1), memory)
        return torch.cat([encoded, memory], -1), memory

    def forward(self, td, unroll=False):
        """Workers act with it. The learner's call goes through it too, as DDP needs."""
        if unroll:
            return self.unroll(td)
        features, td["next", "memory"] = self.step(td["observation"], td["prev_reward"], td.get("memory", None))
        distribution = Categorical(logits=self.actor(features))
        td["action"] = distribution.sample()
        td["action_log_prob"] = distribution.log_prob(td["action"])
        return td

    def unroll(self, batch):
        """The logits, the values and the next states' values of [envs, steps], from each row's recorded memory."""
        observations, prev_rewards, ends = batch["observation"], batch["prev_reward"], batch["next", "done"]
        memory, features = batch["memory"][:, 0], []
        for t in range(batch.shape[1]):
            present, memory = self.step(observations[:, t], prev_rewards[:, t], memory)
            features.append(present)
            memory = memory * ~ends[:, t]
        features = torch.stack(features, 1)
        with torch.no_grad():  # from the next observation, which after a truncation is not the next step's
            inputs = batch["next", "observation"], batch["next", "reward"], features[..., WIDTH:]
            next_values = self.critic(self.step(*(each.flatten(0, 1) for each in inputs))[0]).reshape(batch.shape)
        return self.actor(features), self.critic(features)[..., 0], next_values


@torch.no_grad()
def v_trace(batch, rewards, log_prob, values, next_values):
    """The values' targets and the advantages of Espeholt et al. (2018), with both ratios clipped at 1."""
    ratio = (log_prob - batch["action_log_prob"]).exp().clamp(max=1)
    errors = rewards + GAMMA * next_values * ~batch["next", "terminated"][..., 0] - values
    goes_on = ~batch["next", "done"][..., 0]
    advantages = ratio * errors
    for t in reversed(range(batch.shape[1] - 1)):
        advantages[:, t] += GAMMA * goes_on[:, t] * ratio[:, t] * advantages[:, t + 1]
    return values + advantages, advantages


def update(batch, model, optimizer, scaler, remaining):
    logits, values, next_values = model(batch, unroll=True)
    distribution = Categorical(logits=logits)
    log_prob = distribution.log_prob(batch["action"])
    targets, advantages = v_trace(batch, scaler(batch)[..., 0], log_prob, values, next_values)
    loss = -log_prob * advantages + 0.5 * (values - targets).square() - ENTROPY_BONUS * distribution.entropy()
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * remaining
    optimizer.zero_grad()
    loss.mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


def returns_of_all_ranks(collector):
    """So that all ranks decide alike when to stop."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, [each["return"] for each in collector.pop_episodes() if each["end"] != "lost"])
    return [each for returns in gathered for each in returns]


def mean(returns):
    return statistics.fmean(returns) if returns else float("nan")


def save(path, state):
    with open(path.with_suffix(".partial"), "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".partial").replace(path)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--env", default="CartPole-v1", help="a gymnasium id with vector observations and discrete actions")
    add("--launcher", default="mp", choices=["mp", "submitit", "srun"], help="where the nodes run")
    add("--seed", type=int, default=0, help="for the network and the envs")
    add("--num_nodes", "--num-nodes", type=int, default=1, help=f"nodes of {ENVS_PER_NODE} envs, for each rank")
    add("--total_frames", "--total-frames", type=float, default=1e6, help="of all ranks; it stops sooner once solved")
    add_slurm_argument(parser)
    add("--out", type=Path, help="the folder for the checkpoint, which all hosts see; impala-run/ENV-SEED if unset")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 examples/train_impala.py")
    try:
        args.probe = gymnasium.make(args.env)
    except gymnasium.error.Error as error:
        parser.error(str(error))
    if len(args.probe.observation_space.shape or ()) != 1 or not hasattr(args.probe.action_space, "n"):
        parser.error(f"this agent needs vector observations and discrete actions, which {args.env} lacks")
    return args


def train(args, device):
    checkpoint = (args.out or Path("impala-run", f"{args.env.replace('/', '-')}-{args.seed}")).expanduser()
    checkpoint.mkdir(parents=True, exist_ok=True)
    checkpoint /= "checkpoint.pt"
    torch.manual_seed(args.seed)
    is_first, goal = dist.get_rank() == 0, args.probe.spec.reward_threshold or float("inf")
    agent = Agent(args.probe.observation_space.shape[0], int(args.probe.action_space.n)).to(device)
    model = nn.parallel.DistributedDataParallel(agent)
    optimizer = torch.optim.Adam(model.parameters())
    scaler = RewardScaler(GAMMA, process_group=dist.group.WORLD)

    collector = DistributedDataCollector(  # async: nodes go on collecting while the ranks train
        [SerialEnv(ENVS_PER_NODE, GymEnv, {"name": args.env, "categorical_action_encoding": True})] * args.num_nodes,
        model,
        process_group=dist.group.WORLD,
        frames_per_batch=ENVS_PER_NODE * STEPS,
        total_frames=args.total_frames,
        update_after_each_batch=True,
        seed=args.seed,
        storing_device=device,
        launcher=args.launcher,
        run_name="impala-nodes",
        slurm_kwargs=args.slurm_kwargs,
    )
    parts, returns = {"model": agent, "optimizer": optimizer, "scaler": scaler, "collector": collector}, []
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu")
        returns = state["returns"]
        for name, part in parts.items():
            part.load_state_dict(state[name])
        if is_first:
            print(f"resumed from {checkpoint} at frame {collector.stats()['frames']}", flush=True)

    def save_checkpoint():
        if is_first:  # any rank's state is the whole run's
            save(checkpoint, {"returns": returns} | {name: part.state_dict() for name, part in parts.items()})

    collector.requeue_on_signal(save_checkpoint)
    frames, batches = collector.stats()["frames"], 0
    with collector, tqdm(total=collector.total_frames, initial=frames, unit="frame", disable=not is_first) as bar:
        while not (len(returns) == 50 and mean(returns) >= goal) and (batch := collector.next()) is not None:
            update(batch, model, optimizer, scaler, remaining=1 - frames / collector.total_frames)
            frames, batches = collector.stats()["frames"], batches + 1
            returns = (returns + returns_of_all_ranks(collector))[-50:]
            if batches % 50 == 0:  # preemption and a host's failure give no warning
                save_checkpoint()
            bar.set_postfix_str(f"mean return {mean(returns):.1f}", refresh=False)
            bar.update(frames - bar.n)
    save_checkpoint()
    if is_first:
        print(f"frames: {frames}\nmean return: {mean(returns):.1f}")


def main():
    args, device = parse(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    dist.barrier()  # until rank 0 has saved
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
