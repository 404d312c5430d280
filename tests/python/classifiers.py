"""Trains classifiers on whole batches with PyTorch's own losses, and runs hasten's in transformers' pipeline.

Usage: classifiers.py JOBS. Each job has class `weights` and a `folder` with `data.jsonl`
and the models `start` and `ours`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers as hf

BATCH_SIZE = 5
STEPS = 6


def loss_of(model, inputs, labels, weights):
    """`inputs` has each text apart, since the tiny tokenizer cannot pad."""
    ids = model.config.label2id
    logits = torch.cat([model(**each).logits for each in inputs])
    if model.config.problem_type == "single_label_classification":
        targets = torch.tensor([ids[label] for label in labels])
        return torch.nn.CrossEntropyLoss(weight=torch.tensor(weights))(logits, targets)
    targets = torch.tensor([[float(name in present) for name in sorted(ids, key=ids.get)] for present in labels])
    if weights is None:
        losses = [model(**each, labels=target[None]).loss for each, target in zip(inputs, targets, strict=True)]
        return torch.stack(losses).mean()
    return torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weights))(logits, targets)


def run(job):
    folder = Path(job["folder"])
    rows = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "start")
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder / "start").eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    losses, grad_norms = [], []
    for step in range(STEPS):
        start = step * BATCH_SIZE % len(rows)
        batch = rows[start : start + BATCH_SIZE]
        inputs = [tokenizer(row["text"], return_tensors="pt") for row in batch]
        loss = loss_of(model, inputs, [row["label"] for row in batch], job["weights"])
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf")).item())
        optimizer.step()

    pipeline = hf.pipeline("text-classification", model=str(folder / "ours"), top_k=None, device="cpu")
    results = pipeline([row["text"] for row in rows])
    probabilities = [{each["label"]: each["score"] for each in result} for result in results]
    return {"loss": losses, "grad_norm": grad_norms, "probabilities": probabilities}


if __name__ == "__main__":
    print(json.dumps([run(job) for job in json.loads(sys.argv[1])]))
