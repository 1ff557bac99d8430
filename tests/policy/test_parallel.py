"""Policies inside DistributedDataParallel, and those that FSDP2 has sharded."""

import copy
import threading
import weakref

import gymnasium
import pytest
import torch
import torch.distributed as dist
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import distcollect as dc
from tests.episode_fakes import Dice
from tests.helpers import collector, sampled
from tests.ranks import on_ranks, world

ENGINES = pytest.mark.parametrize(
    "kind", sampled(["in-process", "multi-sync", "dist-sync"], ["in-process", "multi-sync"])
)
#: The oldest torch can shard on CPUs, but cannot then run the module.
FSDP_RUNS_ON_CPUS = hasattr(torch.cpu.Stream, "record_event")


class Net(nn.Module):
    """No size is a multiple of the number of ranks."""

    def __init__(self):
        super().__init__()
        self.first, self.core, self.last = nn.Linear(3, 5), nn.LSTM(5, 7), nn.Linear(7, 1)
        self.register_buffer("offset", torch.zeros(1))
        self.gain = 1.0

    def forward(self, observation):
        features = self.first(observation).tanh().reshape(1, -1, 5)
        return self.gain * self.last(self.core(features)[0]).reshape(*observation.shape[:-1], 1) + self.offset

    def act(self, observation):
        return self.forward(observation)


def new_net():
    torch.manual_seed(0)
    return Net()


def assert_acts_like(net, batch):
    torch.testing.assert_close(batch["action"], net(batch["observation"]).detach())


def learn(model, net, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.zero_grad()
    model(batch["observation"]).sub(1).square().mean().backward()
    optimizer.step()
    net.gain += 0.5
    net.offset += 0.25


def as_td_module(net):
    return TensorDictModule(net, ["observation"], ["action"])


def by_its_module(ddp):
    return lambda td: td.set("action", ddp.module.act(td["observation"]))


@ENGINES
def test_a_replicated_module_is_passed_and_pushed_as_it_is(kind):
    def run(rank):
        forms = {
            "itself": lambda net, ddp: (ddp, {}, None),
            "inside": lambda net, ddp: (TensorDictSequential(as_td_module(ddp)), {}, None),
            "a closure": lambda net, ddp: (by_its_module(ddp), {}, None),
            "compiled": lambda net, ddp: (torch.compile(ddp, backend="eager"), {}, None),
            "only pushed": lambda net, ddp: (net, {}, lambda: ddp),
            "its state dict": lambda net, ddp: (net, {}, ddp.state_dict),
            "a plain push": lambda net, ddp: (ddp, {}, net.state_dict),
            "beside a factory": lambda net, ddp: (ddp, {"policy_factory": Net}, None),
        }
        for name, form in forms.items():
            ddp = DistributedDataParallel(net := new_net())
            policy, options, weights = form(net, ddp)
            if name == "compiled" and kind != "dist-sync":  # it is slow
                continue
            with collector(kind, [Dice], policy, frames=4, batches=4, **options, **world()) as running:
                for batch in running:
                    assert_acts_like(net, batch)
                    learn(ddp, net, batch)
                    running.update_policy_weights_(weights and weights())

    on_ranks(2, run)


def test_a_replicated_tensordict_policy_and_a_checkpoint_that_resumes_without_the_wrapper():
    def run(rank):
        ddp = DistributedDataParallel(net := new_net())
        whole = DistributedDataParallel(as_td_module(other := new_net()))
        whole.register_forward_hook(lambda module, inputs, td: td.set("seen", td["action"] + 1))
        with collector("in-process", Dice, whole, frames=4, **world()) as running:
            assert_acts_like(other, batch := next(running))
            assert torch.equal(batch["seen"], batch["action"] + 1)
        with collector("in-process", Dice, as_td_module(ddp), frames=4, **world()) as running:
            learn(ddp, net, next(running))
            running.update_policy_weights_()
            return running.state_dict(), net.state_dict(), net.gain

    (state, weights, gain), _ = on_ranks(2, run)
    trained = Net()
    trained.gain = gain
    trained.load_state_dict(weights)
    with collector("in-process", Dice, as_td_module(Net()), frames=4) as running:
        running.load_state_dict(state)
        assert_acts_like(trained, next(running))


def sharded_net(**options):
    net, mesh = new_net(), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(net.first, mesh=mesh, **options)
    fully_shard(net, mesh=mesh, **options)
    register_fsdp_forward_method(net, "act")
    return net


def gathered(net):
    plain = Net()
    plain.gain = net.gain
    state = net.state_dict()
    plain.load_state_dict(
        {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in state.items()}
    )
    return plain


def learn_sharded(net, batch):
    if FSDP_RUNS_ON_CPUS:
        return learn(net, net, batch)
    for parameter in net.parameters():
        parameter.data.to_local().add_(0.1 + dist.get_rank())


@ENGINES
def test_after_a_push_of_a_sharded_module_the_workers_act_like_the_gathered_one(kind):
    def run(rank):
        forms = [
            lambda net: (net, {}, None),
            lambda net: (as_td_module(net), {}, None),
            lambda net: (lambda td: td.set("action", net.act(td["observation"])), {}, net.state_dict),
            lambda net: (net, {"policy_factory": Net}, None),
            lambda net: (new_net(), {}, lambda: net),
        ]
        for form in forms:
            policy, options, weights = form(net := sharded_net())
            with collector(kind, [Dice], policy, frames=4, batches=6, **options, **world()) as running:
                actions = set()
                for batch in running:
                    assert_acts_like(gathered(net), batch)
                    learn_sharded(net, batch)
                    pushed = weights and weights()
                    with torch.inference_mode():
                        running.update_policy_weights_(pushed)
                    actions.add(gathered(net)(torch.ones(3)).item())
                assert len(actions) == 3

    on_ranks(2, run)


def test_automatic_pushes_a_checkpoint_a_server_and_an_evaluator_gather_one_tensor_at_a_time():
    def run(rank):
        net, full_tensor, wholes, threads = sharded_net(), DTensor.full_tensor, [], set()

        def watched(tensor):
            assert not any(each() is not None for each in wholes)
            threads.add(threading.current_thread())
            wholes.append(weakref.ref(whole := full_tensor(tensor)))
            return whole

        def watching(action):
            DTensor.full_tensor = watched
            result = action()
            DTensor.full_tensor = full_tensor
            return result

        with collector("always-sync", [Dice], net, frames=4, inference="node", **world()) as running:
            for _ in range(2):
                batch = watching(running.next)
                assert_acts_like(gathered(net), batch)
                learn_sharded(net, batch)
            saved = watching(running.state_dict)["policy_weights"]
        torch.testing.assert_close(saved, dict(gathered(net).state_dict()))
        with dc.Evaluator(Dice, net, episodes=1) as evaluator:
            batch = watching(evaluator.evaluate)["batch"]
        assert_acts_like(gathered(net), batch)
        assert len(wholes) == 4 * 8 and threads == {threading.main_thread()}

    on_ranks(3, run)


def test_a_rank_that_has_failed_does_not_leave_the_others_gathering():
    def run(rank):
        with collector(
            "multi-sync", [Dice], sharded_net(), frames=4, update_after_each_batch=True, **world()
        ) as running:
            next(running)
            if rank:
                running.shutdown()
            with pytest.raises(RuntimeError, match="the collector has been shut down"):
                next(running)

    on_ranks(2, run)


def test_the_copies_that_a_forward_pass_leaves_in_less_precision_are_not_pushed():
    def run(rank):
        net = sharded_net(mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        expected = gathered(net)
        if FSDP_RUNS_ON_CPUS:
            net.unshard()
            assert net.last.weight.dtype is torch.bfloat16
        with collector("in-process", Dice, net, frames=4, **world()) as running:
            assert_acts_like(expected, next(running))

    on_ranks(2, run)


class Restores(Net):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.norm = self.last.weight.norm()


def test_a_sharded_module_that_cannot_be_sent_names_policy_factory_which_then_works():
    def run(rank):
        mesh, expected = init_device_mesh("cpu", (2,)), new_net()
        split = parallelize_module(copy.deepcopy(expected), mesh, {"first": ColwiseParallel()})
        locked, restores = sharded_net(), fully_shard(Restores(), mesh=mesh)
        locked.lock = threading.Lock()
        locked.core = checkpoint_wrapper(locked.core)
        for kind, policy in [("in-process", split), *(("multi-sync", each) for each in (split, locked, restores))]:
            with pytest.raises(TypeError, match="plain copy of this sharded policy .* Give a policy_factory"):
                collector(kind, [Dice], policy, frames=4, **world())
        for policy in (split, locked):
            with collector("in-process", Dice, policy, policy_factory=Net, frames=4, **world()) as running:
                assert_acts_like(expected, next(running))

    on_ranks(2, run)


def test_a_hook_with_keywords_may_have_any_number():
    """A worker's own hooks are numbered from wherever its process has got to."""
    net, first = nn.Linear(4, 2), torch.utils.hooks.RemovableHandle.next_id
    for _ in range(50):
        net.register_forward_pre_hook(lambda module, args, kwargs: None, with_kwargs=True)
    torch.utils.hooks.RemovableHandle.next_id = first
    with collector("in-process", lambda: gymnasium.make("CartPole-v1"), net, frames=2) as running:
        assert next(running)["action"].shape == (2, 2)
