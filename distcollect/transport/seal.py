"""Encrypts and authenticates with AES-GCM what one end of a stream sends, and arrays that no stream covers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from distcollect.util.memory import Recycler

#: Sealing makes a record this many bytes longer.
TAG_BYTES = 16
#: The most that one record holds. Its copies should stay in the CPU's cache.
RECORD_BYTES = 1 << 20


class BrokenSeal(RuntimeError):
    """What arrived is not what the other end sent next."""

    def __init__(self) -> None:
        super().__init__("a message was altered, repeated or reordered on its way")


class Seal:
    """One direction of one connection. A record's nonce is its number, so records open only in the order of sealing."""

    def __init__(self, key: bytes) -> None:
        self._cipher, self._numbers = AESGCM(key), itertools.count()

    def _nonce(self) -> bytes:
        return next(self._numbers).to_bytes(12, "big")

    def apply(self, plain: Any, *, into: Any) -> None:
        self._cipher.encrypt_into(self._nonce(), plain, None, into)

    def open(self, sealed: Any, *, into: Any) -> None:
        try:
            self._cipher.decrypt_into(self._nonce(), sealed, None, into)
        except InvalidTag:
            raise BrokenSeal from None


@dataclass(frozen=True, kw_only=True, repr=False)
class Keys:
    """What one end of a connection derives its keys from."""

    secret: str
    #: The exchange in which the ends proved the secret. It has a random number from each, so no key is used twice.
    transcript: bytes
    is_supervisor: bool

    def seals(self, purpose: str) -> tuple[Seal, Seal]:
        """For what this end sends, and for what it receives. Ask only once for each purpose."""
        down, up = (
            Seal(HKDF(SHA256(), 16, self.transcript, f"{purpose}, {way}".encode()).derive(self.secret.encode()))
            for way in ("down", "up")
        )
        return (down, up) if self.is_supervisor else (up, down)


def sealed_size(size: int) -> int:
    return size + -(-size // RECORD_BYTES) * TAG_BYTES


def _records(size: int) -> Iterator[tuple[slice, slice]]:
    """Where each record lies in the plain data, and in the sealed."""
    for number, start in enumerate(range(0, size, RECORD_BYTES)):
        stop = min(start + RECORD_BYTES, size)
        yield slice(start, stop), slice(start + number * TAG_BYTES, stop + (number + 1) * TAG_BYTES)


class DataSeal:
    """Arrays open only in the order in which the other end sealed them."""

    def __init__(self, keys: Keys, memory: Recycler) -> None:
        self._outgoing, self._incoming = keys.seals("data")
        self._memory = memory

    def apply(self, data: np.ndarray) -> np.ndarray:
        sealed = self._memory.take(sealed_size(len(data)))
        for in_plain, in_sealed in _records(len(data)):
            self._outgoing.apply(data[in_plain], into=sealed[in_sealed])
        return sealed

    def open(self, sealed: np.ndarray, size: int) -> np.ndarray:
        data = self._memory.take(size)
        for in_plain, in_sealed in _records(size):
            self._incoming.open(sealed[in_sealed], into=data[in_plain])
        return data
