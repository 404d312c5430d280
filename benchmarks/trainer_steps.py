"""peer.py's job under transformers' Trainer, with the same arguments, batches and metrics file."""

import json
import time
from pathlib import Path
from typing import Any

import transformers as hf
from peer import encode, load_model, parse_arguments, read_records


class MetricsWriter(hf.TrainerCallback):  # type: ignore[misc]
    def __init__(self, file: Path) -> None:
        self.file = file
        self.start = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            with self.file.open("a") as metrics:
                print(json.dumps({"loss": logs["loss"], "seconds": time.perf_counter() - self.start}), file=metrics)


def main() -> None:
    job = parse_arguments()
    tokenizer = hf.AutoTokenizer.from_pretrained(job.model)
    model = load_model(job, [])
    model.config.use_cache = False
    records = read_records(job.data)[: job.max_steps * job.batch_size]
    examples = [encode(job, tokenizer, model.config.is_encoder_decoder, record) for record in records]
    settings = hf.TrainingArguments(
        str(job.output),
        per_device_train_batch_size=job.batch_size,
        max_steps=job.max_steps,
        learning_rate=job.lr,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    writer = MetricsWriter(job.output / "metrics.jsonl")
    hf.Trainer(model, settings, hf.DataCollatorForSeq2Seq(tokenizer), examples, callbacks=[writer]).train()


if __name__ == "__main__":
    main()
