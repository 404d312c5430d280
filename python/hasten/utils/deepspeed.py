"""What stands for a DeepSpeed config's optimizer and scheduler."""

from ..deepspeed_config import DummyOptim, DummyScheduler

__all__ = ["DummyOptim", "DummyScheduler"]
