"""The chat job in TRL's SFTTrainer, on the batches of peer.py and with nothing that would slow it by default.

It writes a line for each step to OUTPUT/metrics.jsonl, as hasten does.
"""

import argparse
import json
import time
from typing import Any

import datasets
import peft
import torch
import transformers as hf
import trl
from peer import encode, make_parser, read_records

# How a batch goes through the model: as one rectangle, an example at a time, or as one row without padding.
LAYOUTS = ["padded", "accumulated", "padding-free"]
# bf16 is autocast, and bf16-weights also keeps the frozen weights in that type.
PRECISIONS = ["fp32", "bf16", "bf16-weights"]


class StepClock(hf.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.started = 0.0
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_arguments: Any, **_keywords: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_arguments: Any, **_keywords: Any) -> None:
        self.steps.append({"seconds": time.perf_counter() - self.started})

    def on_log(self, *_arguments: Any, logs: dict[str, float], **_keywords: Any) -> None:
        if "loss" in logs:
            self.steps[-1]["loss"] = float(logs["loss"])
            self.steps[-1]["tokens_so_far"] = float(logs["num_tokens"])


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    for name in ["--max-steps", "--max-length", "--lora-rank"]:
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--layout", choices=LAYOUTS, required=True)
    parser.add_argument("--precision", choices=PRECISIONS, required=True)
    return parser.parse_args()


def common_settings(job: argparse.Namespace) -> dict[str, Any]:
    """What the configs of all of TRL's trainers take."""
    micro_batch_size = 1 if job.layout == "accumulated" else job.batch_size
    return {
        "output_dir": str(job.output),
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": job.batch_size // micro_batch_size,
        "max_steps": job.max_steps,
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "bf16": job.precision != "fp32",
        "gradient_checkpointing": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(job: argparse.Namespace, trainer: Any, config: Any, data: Any, **more: Any) -> None:
    dtype = torch.bfloat16 if job.precision == "bf16-weights" else torch.float32
    clock = StepClock()
    trainer(
        hf.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype),
        args=config,
        train_dataset=data,
        processing_class=hf.AutoTokenizer.from_pretrained(job.model),
        peft_config=peft.LoraConfig(r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear"),
        callbacks=[clock],
        **more,
    ).train()
    (job.output / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in clock.steps))


def main() -> None:
    job = parse_arguments()
    tokenizer = hf.AutoTokenizer.from_pretrained(job.model)
    records = read_records(job.data)[: job.max_steps * job.batch_size]
    examples = [encode(job, tokenizer, False, record) for record in records]
    # The examples are cut already.
    config = trl.SFTConfig(**common_settings(job), padding_free=job.layout == "padding-free", max_length=None)
    train(job, trl.SFTTrainer, config, datasets.Dataset.from_list(examples))


if __name__ == "__main__":
    main()
