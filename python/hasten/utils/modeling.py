"""Device maps."""

from ..device_maps import get_balanced_memory, get_max_memory, infer_auto_device_map

__all__ = ["get_balanced_memory", "get_max_memory", "infer_auto_device_map"]
