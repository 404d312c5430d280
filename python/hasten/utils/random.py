"""Seeding."""

from ..randomness import set_seed

__all__ = ["set_seed"]
