"""What transformers computes for examples, in the padded batches that it takes."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf

IGNORED = -100

Example = dict[str, list[int]]


def is_classifier(config: Any) -> bool:
    return "bert" in config.model_type


def loader_of(config: Any) -> Any:
    if is_classifier(config):
        return hf.AutoModelForSequenceClassification
    if "vision_config" in config.sub_configs:
        return hf.AutoModelForImageTextToText
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def load(name: str | Path, **options: Any) -> Any:
    """Fails unless the stored tensors are exactly those that the model has."""
    loader = loader_of(hf.AutoConfig.from_pretrained(name))
    model, problems = loader.from_pretrained(name, output_loading_info=True, **options)
    if any(problems.values()):
        raise ValueError(f"{name}: {problems}")
    return model.eval()


def forward(model: Any, examples: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean loss of a padded batch, and the logits that predict its target tokens."""

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, filler)

    if is_classifier(model.config):
        # The source and the target are a pair of texts, and the source's length gives the label.
        inputs, count = [example["source"] + example["target"] for example in examples], model.config.num_labels
        labels = torch.tensor([len(example["source"]) % max(count, 2) for example in examples])
        types = padded([[0] * len(example["source"]) + [1] * len(example["target"]) for example in examples], 0)
        more = {"token_type_ids": types} if model.config.model_type == "bert" else {}
        labels = labels if count > 1 else labels.float()
        output = model(input_ids=padded(inputs, 0), attention_mask=padded(inputs, -1) >= 0, labels=labels, **more)
        return output.loss, output.logits
    if model.config.is_encoder_decoder:
        inputs = [example["source"] for example in examples]
        labels = padded([example["target"] for example in examples], IGNORED)
    else:
        inputs = [example["source"] + example["target"] for example in examples]
        labels = padded([[IGNORED] * len(example["source"]) + example["target"] for example in examples], IGNORED)
    output = model(input_ids=padded(inputs, 0), attention_mask=padded(inputs, -1) >= 0, labels=labels, use_cache=False)
    if model.config.is_encoder_decoder:
        return output.loss, output.logits[labels != IGNORED]
    return output.loss, output.logits[:, :-1][labels[:, 1:] != IGNORED]


def forward_apart(model: Any, examples: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    """As `forward`, with each example alone. In a batch, the longest would choose LongRoPE's frequencies for all."""
    losses, logits = zip(*(forward(model, [example]) for example in examples), strict=True)
    counts = torch.tensor([len(rows) for rows in logits])
    return (torch.stack(losses) * counts).sum() / counts.sum(), torch.cat(logits)


def generate(model: Any, prompt: list[int], **options: Any) -> list[int]:
    """The new tokens."""
    ids = torch.tensor([prompt])
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return list(output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist())
