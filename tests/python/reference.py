"""What transformers computes for examples, in the padded batches that it takes."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf

IGNORED = -100

Example = dict[str, list[int]]


def load(name: str | Path, **options: Any) -> Any:
    """Fails unless the stored tensors are exactly those that the model has."""
    is_encoder_decoder = hf.AutoConfig.from_pretrained(name).is_encoder_decoder
    loader = hf.AutoModelForSeq2SeqLM if is_encoder_decoder else hf.AutoModelForCausalLM
    model, problems = loader.from_pretrained(name, output_loading_info=True, **options)
    if any(problems.values()):
        raise ValueError(f"{name}: {problems}")
    return model.eval()


def forward(model: Any, examples: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean loss of a padded batch, and the logits that predict its target tokens."""

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, filler)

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
