"""Saving and loading one sharded model or optimizer."""

from ..sharded_files import load_fsdp_model, load_fsdp_optimizer, save_fsdp_model, save_fsdp_optimizer

__all__ = ["load_fsdp_model", "load_fsdp_optimizer", "save_fsdp_model", "save_fsdp_optimizer"]
