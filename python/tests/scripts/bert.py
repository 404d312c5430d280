"""A transformers BERT with accumulation, clipping, ragged batches and evaluation. Written for accelerate."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens = pad_sequence(rows, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens[:, 0] % 2}


rule, output = sys.argv[1:]
accelerator = Accelerator(gradient_accumulation_steps=3)
set_seed(2)
rows = [torch.randint(1, 20, (length,)) for length in torch.randint(3, 12, (61,)).tolist()]
sizes = {"vocab_size": 20, "hidden_size": 18, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 31}
model = BertForSequenceClassification(BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
groups = [
    {"params": [each for each in model.parameters() if each.dim() > 1], "weight_decay": 0.01},
    {"params": [each for each in model.parameters() if each.dim() == 1], "weight_decay": 0},
]
optimizer = torch.optim.SGD(groups, lr=0.3) if rule == "sgd" else torch.optim.AdamW(groups, lr=3e-3)
training = DataLoader(rows, batch_size=3, shuffle=True, collate_fn=collate)
held_out = DataLoader(rows[:23], batch_size=5, collate_fn=collate)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, (50 - step) / 48))
model, optimizer, training, held_out, scheduler = accelerator.prepare(model, optimizer, training, held_out, scheduler)

losses, norms = [], []
for _ in range(3):
    model.train()
    for batch in training:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean())
    model.eval()
    with torch.no_grad():
        gathered = [accelerator.gather_for_metrics((model(**batch).logits, batch["labels"])) for batch in held_out]

logits, labels = map(torch.cat, zip(*gathered, strict=True))
accelerator.print(f"accuracy {(logits.argmax(1) == labels).float().mean():.2f} on {len(labels)}")
result = {"weights": accelerator.get_state_dict(model), "losses": torch.stack(losses), "logits": logits}
accelerator.save({**result, "norms": torch.stack(norms)}, output)
