"""What weights cost in bytes, memory and time: python -m benchmarks.weights [NAME ...].

`wire` needs the `lora` extra, and downloads distilgpt2. `memory` needs 12 GB. Only `push` needs an idle machine.

The nodes are local, and use gloo. Bytes are the kernel's counts for all of a node's TCP sockets, and the nodes' actions
are checked against the learner's model.

Memory is the kernel's peak resident size, less that of a run whose policy is a few bytes. A run has two nodes of one
worker and eight pushes in which every element changes, and one node is killed and replaced halfway. Whether a version's
memory is free in time for the next varies, so async figures are the range of three runs.

The timed push has 100 tensors, and its CPU time is the learner's and one node's. The plain copy goes into memory that
is already mapped. A comparison stops at a tensor's first difference, so a change to only the last element is the worst
case: it reads every tensor twice. For delivery the kernel copies each tensor twice, into the node's copy of the
version, and the worker copies that into its policy.
"""

import contextlib
import gc
import os
import re
import signal
import socket
import statistics
import struct
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import distcollect as dc
from benchmarks.measure import ratios, spread
from distcollect.process import forkserver

_BYTES_RECEIVED = "128xQ"  # of Linux's struct tcp_info


class Tokens(gymnasium.Env):
    """Shows four tokens, and reports on the process that it runs in."""

    observation_space = gymnasium.spaces.Box(0, 1000, (4,), np.int64)
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def reset(self, **_):
        return np.arange(4), {}

    def step(self, action):
        return np.arange(4), 0.0, False, False, {}

    def bytes_received(self):
        """By the kernel's count, on all the TCP sockets of this process."""
        total = 0
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as end:
                info = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, struct.calcsize(_BYTES_RECEIVED))
                total += struct.unpack(_BYTES_RECEIVED, info)[0]
        return total

    def pid(self):
        return os.getpid()

    def cpu_seconds(self):
        return time.process_time()


def local(policy, *, nodes=2, sync=True, **options):
    frames = nodes if sync else 1
    return dc.DistributedDataCollector(
        [Tokens] * nodes, policy, frames_per_batch=frames, sync=sync, launcher="mp", **options
    )


class LowRank(nn.Module):
    """A frozen layer, plus the product of two thin matrices."""

    def __init__(self, layer, rank=4):
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer = layer
        self.down = nn.Parameter(torch.randn(inputs, rank) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, x):
        return self.layer(x) + x @ self.down @ self.up


class LanguagePolicy(nn.Module):
    """distilgpt2 with LoRA in its attention. The action is one logit, so that any wrong weight shows."""

    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
        for block in self.model.transformer.h:
            block.attn.c_attn = LowRank(block.attn.c_attn)

    def forward(self, tokens):
        return self.model(tokens[None]).logits[0, -1, :1]


def wire():
    """The bytes that reach a node, with distilgpt2 and LoRA weights. Each batch is checked against the model."""
    model = LanguagePolicy()
    lora = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    sizes = [sum(tensor.nbytes for tensor in tensors) / 1e6 for tensors in (model.parameters(), lora.values())]
    print(f"the model has {sizes[0]:.0f} MB, of which LoRA {sizes[1]:.3f} MB")
    for name, policy, factory in (("policy_factory", lora, LanguagePolicy), ("the whole model as policy", model, None)):
        with local(policy, policy_factory=factory) as collector:
            counts = []
            for _ in range(2):
                actions = next(collector)["action"]
                torch.testing.assert_close(actions, model(torch.arange(4)).detach().expand_as(actions))
                counts.append(np.array(collector.call_env("bytes_received")) / 1e6)
                for tensor in lora.values():
                    tensor.data += 0.1 * torch.randn_like(tensor)
                collector.update_policy_weights_()
        print(f"{name}: {max(counts[0]):.3f} MB at the start, and {max(counts[1] - counts[0]):.3f} MB for a push")


class Ballast(nn.Module):
    """`count` tensors of `size` bytes in all. Its action is the least of their last elements."""

    def __init__(self, size, count):
        super().__init__()
        self.tensors = nn.ParameterList(torch.ones(size // 4 // count) for _ in range(count))

    def forward(self, tokens):
        return torch.stack([tensor[-1:] for tensor in self.tensors]).amin(0)

    def train_on(self, elements=slice(None)):
        for tensor in self.tensors:
            tensor.data[elements] += 1


def peak(pid="self"):
    """The most memory that the process has had resident, by the kernel's own record."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def peaks(size, count, sync):
    """Of the learner and of the largest node, over eight pushes, with a node killed and replaced after four."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    policy, of_nodes = Ballast(size, count), []
    with local(policy, sync=sync) as collector:
        for number in range(9):
            batch = next(collector)
            assert torch.equal(batch["action"][..., 0], batch["collector", "policy_version"] + 1.0)
            pids = [node["pid"] for node in collector.stats()["nodes"] if node["state"] == "running"]
            of_nodes += map(peak, pids)
            if number == 4:
                os.kill(pids[0], signal.SIGKILL)
                while not collector.stats()["restarts"] or len(collector.call_env("cpu_seconds")) < 2:
                    time.sleep(0.1)
            policy.train_on()
            collector.update_policy_weights_()
    return np.array([peak(), max(of_nodes)])


def memory():
    """Peak memory with a policy of 1 GB that changes all over on each push, less that with one of a few bytes."""
    size, without_weights = 10**9, peaks(4, 1, True)
    for count, sync in ((1, True), (250, True), (250, False)):
        learner, node = (peaks(size, count, sync) - without_weights) / size
        mode = "sync" if sync else "async"
        print(f"{mode}, {count} tensors: learner {learner:.2f} and node {node:.2f} times the policy", flush=True)


def cpu_seconds(function):
    began = time.process_time()
    function()
    return time.process_time() - began


def push():
    """CPU time for `update_policy_weights_()`, over a copy into mapped memory, and for all until the next batch."""
    torch.set_num_threads(1)  # idle threads spin, which counts as CPU time
    changes = {"all changed": slice(None), "none changed": slice(0), "last elements changed": slice(-1, None)}
    for size, count in ((10**8, 100), (20_000, 6)):
        policy, spare = Ballast(size, count), Ballast(size, count)
        pairs = [(ours.data, theirs.data) for ours, theirs in zip(policy.tensors, spare.tensors, strict=True)]
        with local(policy, nodes=1) as collector:
            for name, elements in changes.items():
                copies, calls, totals = [], [], []
                for _ in range(25):
                    policy.train_on(elements)
                    copies.append(cpu_seconds(lambda pairs=pairs: [target.copy_(source) for source, target in pairs]))
                    [before] = collector.call_env("cpu_seconds")
                    calls.append(cpu_seconds(collector.update_policy_weights_))
                    in_learner = calls[-1] + cpu_seconds(collector.next)
                    totals.append(in_learner + collector.call_env("cpu_seconds")[0] - before)
                call, total = (1e3 * statistics.median(each[5:]) for each in (calls, totals))
                print(
                    f"{size / 1e6:g} MB in {count} tensors, {name}: the call takes {call:.3f} ms, "
                    f"{spread(ratios(calls, copies)[5:])} of a copy; "
                    f"learner and node take {total:.2f} ms, {spread(ratios(totals, copies)[5:])} of a copy"
                )


if __name__ == "__main__":
    ALL = {each.__name__: each for each in (wire, memory, push)}
    with contextlib.closing(forkserver.Lease()):
        for chosen in sys.argv[1:] or ALL:
            print(f"\n{chosen}: {ALL[chosen].__doc__}", flush=True)
            ALL[chosen]()
