"""The engine's loss scale for fp16, with the state dict of PyTorch's `GradScaler`."""

import json
from typing import Any

from ._engine import native


class GradScaler(native.Scaler):
    def __init__(self, init_scale: float, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
        self._rule = {
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
        }

    def state_dict(self) -> dict[str, Any]:
        scale = json.loads(self.to_json())
        return {"scale": scale["factor"], **self._rule, "_growth_tracker": scale["clean_steps"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The rule stays the program's."""
        scale = {"factor": state_dict["scale"], "skips_in_a_row": 0, "clean_steps": state_dict["_growth_tracker"]}
        self.load_json(json.dumps(scale))
