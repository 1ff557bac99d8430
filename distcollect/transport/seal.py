"""Encrypts and authenticates what one end of a connection sends, with AES-GCM."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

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
