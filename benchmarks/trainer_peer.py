"""Trains a translator or a classifier with transformers' Trainer, and scores it on held-out data before and after.

It prints the scores as `hasten finetune --json` does. Its BLEU is sacrebleu's.
"""

import argparse
import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Any

import sacrebleu
import transformers as hf
from peer import Row, class_names, make_parser, read_records

MAX_NEW_TOKENS = 128
WARMUP_PERCENT = 3


class Task:
    def __init__(self, job: argparse.Namespace, classes: list[str]) -> None:
        self.job = job
        # Empty for a translator.
        self.classes = classes
        self.tokenizer = hf.AutoTokenizer.from_pretrained(job.model)
        if classes:
            self.model = hf.AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=len(classes))
            self.collate = hf.DataCollatorWithPadding(self.tokenizer)
        else:
            self.model = hf.AutoModelForSeq2SeqLM.from_pretrained(job.model)
            self.collate = hf.DataCollatorForSeq2Seq(self.tokenizer)

    def source(self, record: Row) -> str:
        return str(self.job.prefix + record[self.job.source])

    def encode(self, record: Row) -> dict[str, Any]:
        target = record[self.job.target]
        labels = self.classes.index(target) if self.classes else self.tokenizer(text_target=target).input_ids
        return {**self.tokenizer(self.source(record)), "labels": labels}

    def predict(self, records: list[Row]) -> list[str]:
        batch = self.tokenizer([self.source(record) for record in records], padding=True, return_tensors="pt")
        if self.classes:
            return [self.classes[index] for index in self.model(**batch).logits.detach().argmax(1)]
        tokens = self.model.generate(**batch, max_new_tokens=MAX_NEW_TOKENS)
        return list(self.tokenizer.batch_decode(tokens, skip_special_tokens=True))

    def score(self, records: list[Row]) -> dict[str, float]:
        self.model.eval()
        predictions = []
        for start in range(0, len(records), self.job.batch_size):
            predictions += self.predict(records[start : start + self.job.batch_size])
        targets = [record[self.job.target] for record in records]
        if self.classes:
            right = sum(prediction == target for prediction, target in zip(predictions, targets, strict=True))
            return {"accuracy": right / len(records)}
        return {"bleu": sacrebleu.corpus_bleu(predictions, [targets]).score}

    def train(self, records: list[Row]) -> None:
        steps = self.job.epochs * math.ceil(len(records) / self.job.batch_size)
        settings = hf.TrainingArguments(
            str(self.job.output),
            per_device_train_batch_size=self.job.batch_size,
            learning_rate=self.job.lr,
            num_train_epochs=self.job.epochs,
            warmup_steps=steps * WARMUP_PERCENT // 100,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        # Trainer prints its log, and stdout is for the scores.
        with contextlib.redirect_stdout(sys.stderr):
            hf.Trainer(self.model, settings, self.collate, [self.encode(record) for record in records]).train()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--eval-data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    job = parser.parse_args()
    hf.set_seed(42)
    records = read_records(job.data)
    held_out = read_records(job.eval_data)
    task = Task(job, class_names(job, records))
    before = task.score(held_out)
    task.train(records)
    print(json.dumps({"before": before, "after": task.score(held_out)}))


if __name__ == "__main__":
    main()
