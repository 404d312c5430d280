"""Freeing memory, and finding a batch size that fits."""

from ..memory import clear_device_cache, find_executable_batch_size, release_memory

__all__ = ["clear_device_cache", "find_executable_batch_size", "release_memory"]
