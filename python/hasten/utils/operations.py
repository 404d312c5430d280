"""Collectives, and moving nested tensors."""

from ..nested import send_to_device
from ..operations import broadcast, broadcast_object_list, gather, gather_object, pad_across_processes, reduce

__all__ = [
    "broadcast",
    "broadcast_object_list",
    "gather",
    "gather_object",
    "pad_across_processes",
    "reduce",
    "send_to_device",
]
