"""Trains with hasten and with transformers' Trainer under the same settings, and prints each one's held-out score.

The peer's BLEU is sacrebleu's. The two sides draw their own order of examples, dropout masks and new layers.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sacrebleu
import transformers as hf

BATCH_SIZE, MOST_NEW_TOKENS = 32, 128

Row = dict[str, str]


@dataclass
class Job:
    model: str
    source: str
    target: str
    score: str
    lr: float
    epochs: int
    prefix: str = ""


JOBS = {
    "translate": Job("google-t5/t5-small", "fr", "en", "bleu", 3e-4, 1, "translate French to English: "),
    "classify": Job("sentence-transformers/all-MiniLM-L6-v2", "text", "label", "accuracy", 1e-4, 5),
}


def read(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file)) if path.suffix == ".csv" else [json.loads(line) for line in file]


def run_hasten(job: Job, options: argparse.Namespace, output: Path) -> tuple[float, float]:
    flags = {"model": job.model, "data": options.train, "eval-data": options.test, "output": output}
    flags |= {"source": job.source, "target": job.target, "prefix": job.prefix, "lr": job.lr, "epochs": job.epochs}
    flags |= {"batch-size": BATCH_SIZE, "device": "cpu", "json": "true", "overwrite": "true"}
    command = [options.hasten, "finetune", *(f"--{name}={value}" for name, value in flags.items())]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return report["before"][job.score], report["after"][job.score]


def run_peer(job: Job, options: argparse.Namespace, output: Path) -> tuple[float, float]:
    hf.set_seed(42)
    train, test, tokenizer = read(options.train), read(options.test), hf.AutoTokenizer.from_pretrained(job.model)
    classes = sorted({row[job.target] for row in train}) if job.score == "accuracy" else None
    model: Any
    collate: Any
    if classes:
        model = hf.AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=len(classes))
        collate = hf.DataCollatorWithPadding(tokenizer)
    else:
        model, collate = hf.AutoModelForSeq2SeqLM.from_pretrained(job.model), hf.DataCollatorForSeq2Seq(tokenizer)

    def encode(row: Row) -> dict[str, Any]:
        target = row[job.target]
        labels = classes.index(target) if classes else tokenizer(text_target=target).input_ids
        return {**tokenizer(job.prefix + row[job.source]), "labels": labels}

    def score() -> float:
        outputs, answers = [], [row[job.target] for row in test]
        model.eval()
        for start in range(0, len(test), BATCH_SIZE):
            texts = [job.prefix + row[job.source] for row in test[start : start + BATCH_SIZE]]
            batch = tokenizer(texts, padding=True, return_tensors="pt")
            if classes:
                outputs += [classes[index] for index in model(**batch).logits.detach().argmax(1)]
            else:
                tokens = model.generate(**batch, max_new_tokens=MOST_NEW_TOKENS)
                outputs += tokenizer.batch_decode(tokens, skip_special_tokens=True)
        if classes:
            return sum(output == answer for output, answer in zip(outputs, answers, strict=True)) / len(test)
        return float(sacrebleu.corpus_bleu(outputs, [answers]).score)

    before, steps = score(), job.epochs * -(-len(train) // BATCH_SIZE)
    settings = hf.TrainingArguments(
        str(output),
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=job.lr,
        num_train_epochs=job.epochs,
        warmup_steps=steps * 3 // 100,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    hf.Trainer(model, settings, collate, [encode(row) for row in train]).train()
    return before, score()


def main() -> None:
    sides = {"hasten": run_hasten, "peer": run_peer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=list(JOBS))
    parser.add_argument("train", type=Path, help="JSON Lines with `fr` and `en`, or CSV with `text` and `label`")
    parser.add_argument("test", type=Path)
    parser.add_argument("--only", choices=list(sides))
    parser.add_argument("--keep", type=Path, help="a folder for hasten's model and report")
    parser.add_argument("--hasten", type=Path, default=Path(__file__).parent.parent / "target/release/hasten")
    options = parser.parse_args()
    job, scores = JOBS[options.job], []
    for name in [options.only] if options.only else sides:
        with tempfile.TemporaryDirectory() as scratch:
            before, after = sides[name](job, options, (name == "hasten" and options.keep) or Path(scratch))
        print(f"{options.job}, {name}: {job.score} {before:.4g} before, {after:.4g} after", flush=True)
        scores.append(after)
    if scores[0] < 0.95 * scores[-1]:
        sys.exit("hasten's score is more than 5% below the peer's")


if __name__ == "__main__":
    main()
