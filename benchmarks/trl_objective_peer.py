"""The timed jobs of objectives.py in TRL's DPOTrainer and GRPOTrainer, with nothing that would slow them by default.

It writes a line for each step to OUTPUT/metrics.jsonl, as hasten does.
"""

import argparse
from pathlib import Path

import datasets
import trl
from harness.rewards import variety
from peer import read_records
from trl_peer import PRECISIONS, common_settings, train


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objective", choices=["dpo", "grpo"], required=True)
    parser.add_argument("--model", required=True)
    for name in ["--data", "--output"]:
        parser.add_argument(name, type=Path, required=True)
    for name in ["--batch-size", "--max-steps", "--max-length", "--lora-rank"]:
        parser.add_argument(name, type=int, required=True)
    for name in ["--group-size", "--max-new-tokens", "--min-new-tokens"]:
        parser.add_argument(name, type=int)
    parser.add_argument("--lr", type=float, required=True)
    # A batch goes through the model as one rectangle, or a pair or a group at a time.
    parser.add_argument("--layout", choices=["padded", "accumulated"], required=True)
    parser.add_argument("--precision", choices=PRECISIONS, required=True)
    return parser.parse_args()


def main() -> None:
    job = parse_arguments()
    data = datasets.Dataset.from_list(read_records(job.data))
    settings = common_settings(job)
    if job.objective == "dpo":
        train(job, trl.DPOTrainer, trl.DPOConfig(**settings, max_length=job.max_length), data)
        return
    settings["per_device_train_batch_size"] *= job.group_size
    config = trl.GRPOConfig(
        **settings,
        num_generations=job.group_size,
        max_completion_length=job.max_new_tokens,
        generation_kwargs={"min_new_tokens": job.min_new_tokens},
        shuffle_dataset=False,
    )
    train(job, trl.GRPOTrainer, config, data, reward_funcs=variety)


if __name__ == "__main__":
    main()
