"""A module that only the policies' own functions import. Its config is made when it is first asked for."""

import dataclasses
import os


@dataclasses.dataclass
class Noise:
    shift: float = 0.0


@dataclasses.dataclass
class Config:
    noise: Noise = dataclasses.field(default_factory=Noise)


class Session:
    def __init__(self):
        self.pid = os.getpid()

    def close(self):
        pass


noise = Noise()
_config = _session = None


def get_config():
    global _config
    if _config is None:
        _config = Config()
    return _config


def get_session():
    global _session
    if _session is None:
        _session = Session()
    return _session
