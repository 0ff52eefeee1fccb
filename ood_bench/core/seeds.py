"""Keyed randomness: every draw is a function of a key, never of what was drawn before."""

import hashlib


def seed_hash(*key: int | str) -> int:
    """A 31-bit seed for a key. Equal to DomainBed's, so that both make the same splits."""
    return int(hashlib.md5(str(key).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31
