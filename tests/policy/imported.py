"""Policies in a module that workers import, and whose networks and settings are global variables."""

import argparse
import functools

import torch

from tests.fakes import Const
from tests.policy import imported_networks

NET, FROZEN = Const(1.0), Const(100.0).requires_grad_(False)
shift = 0.0
_is_ready = False
_offset = None


def _helper(observation):
    return NET(observation)


def through_a_helper(td):
    return td.set("action", _helper(td["observation"]))


def through_a_generator(td):
    return td.set("action", sum(NET(each) for each in [td["observation"]]))


def through_a_module(td):
    return td.set("action", imported_networks.net(td["observation"]))


def through_a_list(td):
    return td.set("action", imported_networks.layers["last"][0](td["observation"]))


def through_a_default(td, net=NET):
    return td.set("action", net(td["observation"]))


@torch.no_grad()
def through_a_decorator(td):
    return through_a_helper(td)


class ThroughAMethod(torch.nn.Module):
    def forward(self, observation):
        return self.decide(observation)

    def decide(self, observation):
        return NET(observation)


class ThroughItsClass:
    net = NET

    def __call__(self, td):
        return td.set("action", self.net(td["observation"]))


@functools.cache
def cached(*, trains):
    return Const(5.0).requires_grad_(trains)


def shifted(td):
    global _is_ready, _offset
    if not _is_ready:
        _is_ready, _offset = True, lambda: 10.0
    return td.set("action", torch.tensor([shift + _offset()]))


config = argparse.Namespace(shift=0.0)


class Configured(Const):
    def forward(self, observation):
        self.shift = shift  # which does not make the module's variable of that name its own
        return super().forward(observation) + config.shift + self.shift


rate = 0.0


def decays(td):
    global rate
    rate /= 2
    return td.set("action", torch.tensor([rate]))


class Schedule:
    shift = 0.0
    is_late = False


class Norm:
    def __call__(self, x):
        self.update(x)
        return x

    def update(self, x):
        pass


class Agent(Const):
    """Its `update` and its `sample` do not act, although acting code calls those of other objects."""

    def __init__(self):
        super().__init__()
        self.norm, self.memory, self.log_alpha, self.alpha = Norm(), [], torch.nn.Parameter(torch.zeros(1)), 0.0

    def forward(self, observation):
        noise = torch.distributions.Normal(0.0, 1.0).sample() * 0
        return super().forward(self.norm(observation)) + noise + self.alpha + Schedule.shift + 100 * Schedule.is_late

    def act(self, td):
        return td.update({"action": self.forward(td["observation"])})

    def sample(self):
        return self.memory[-1]

    def update(self):
        self.memory += [argparse.Namespace(step=Norm()) for _ in range(100)] + [Norm()]
        self.alpha = self.log_alpha.exp()
        Schedule.shift, Schedule.is_late = 10.0, True
