"""Prints the learning rate of each update that DeepSpeed's engine makes under some schedules.

tests/stored/deepspeed-rates.jsonl is its output. Start it with a launcher, as one process.
"""

import contextlib
import json
import sys

import torch

WARM_UP = {"warmup_num_steps": 4}
SCHEDULERS = [
    ("WarmupLR", {"warmup_min_lr": 0.001, "warmup_max_lr": 0.02}),
    ("WarmupDecayLR", {"warmup_min_lr": 0.002, "warmup_max_lr": 0.02, "total_num_steps": 8, "warmup_type": "linear"}),
    ("WarmupCosineLR", {"warmup_min_ratio": 0.1, "total_num_steps": 10}),
]


def rates(config: dict[str, object]) -> list[float]:
    import deepspeed

    model = torch.nn.Linear(1, 1)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    found = []
    for _ in range(12):
        engine.backward(engine(torch.ones(1, 1)).sum())
        found.append(float(optimizer.param_groups[0]["lr"]))
        engine.step()
    return found


def main() -> None:
    for name, parameters in SCHEDULERS:
        config: dict[str, object] = {
            "train_batch_size": 1,
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
            "scheduler": {"type": name, "params": WARM_UP | parameters},
        }
        with contextlib.redirect_stdout(sys.stderr):
            line = {"config": config, "rates": rates(json.loads(json.dumps(config)))}
        print(json.dumps(line))


if __name__ == "__main__":
    main()
