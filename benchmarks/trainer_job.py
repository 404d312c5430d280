"""Trains a random Llama with transformers' Trainer, and writes each rank's figures to FOLDER/rank-R.json.

It is written for accelerate and knows nothing of hasten, so the same file runs under both.
"""

import argparse
import json
import os
import resource
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from harness.processes import MAXRSS_UNIT_BYTES

# vocab_size, hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, num_key_value_heads
SHAPES = {
    "tiny": (1000, 64, 256, 2, 4, 2),
    "small": (4096, 256, 768, 4, 4, 2),
    "smollm2-135m": (49152, 576, 1536, 30, 9, 3),
    "smollm2-360m": (49152, 960, 2560, 32, 15, 5),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True, help="over all the processes")
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    return parser.parse_args()


class StepClock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        # Trainer has just read the step's loss, and so has waited for the device.
        if "loss" in logs:
            self.times.append(time.perf_counter())


def make_model(shape: str) -> Any:
    vocabulary, width, inner, layers, heads, kv_heads = SHAPES[shape]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def make_examples(count: int, length: int, vocabulary: int) -> list[dict[str, Any]]:
    # Zipf's law gives a random model something to learn, so that a wrong update shows in the next loss.
    frequencies = 1 / torch.arange(1, vocabulary + 1)
    tokens = torch.multinomial(frequencies, count * length, True, generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens.view(count, length)]


def peak_host_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT_BYTES / 1e6


def main() -> None:
    options = parse_arguments()
    arguments = transformers.TrainingArguments(
        output_dir=str(options.folder),
        per_device_train_batch_size=options.batch_size // int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=options.steps,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        use_cpu=options.cpu,
        bf16=options.bf16,
        ddp_find_unused_parameters=False,
        report_to="none",
        disable_tqdm=True,
    )
    # transformers imports these on first use. After that the process is idle: it has joined its job and holds no model.
    make_trainer = transformers.Trainer
    make_model("tiny")
    idle_mb = peak_host_mb()

    examples = make_examples(options.steps * options.batch_size, options.length, SHAPES[options.shape][0])
    clock = StepClock()
    trainer = make_trainer(make_model(options.shape), arguments, train_dataset=examples, callbacks=[clock])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()

    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    device = arguments.device
    figures = {
        "accelerator": type(trainer.accelerator).__module__.partition(".")[0],
        "device": str(device),
        "losses": [step["loss"] for step in steps],
        "grad_norms": [step["grad_norm"] for step in steps],
        "step_seconds": [after - before for before, after in zip(clock.times, clock.times[1:], strict=False)],
        "idle_mb": idle_mb,
        "host_mb": peak_host_mb() - idle_mb,
        "device_mb": None if options.cpu else torch.get_device_module(device).max_memory_allocated() / 1e6,
    }
    (options.folder / f"rank-{arguments.process_index}.json").write_text(json.dumps(figures))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
