"""Opens a folder that hasten saved as a user would, with transformers or PEFT, and writes what they make of it.

Usage: open_saved.py FOLDER EXAMPLES.json. The findings go to FOLDER/peer.safetensors.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from reference import forward, load
from safetensors.torch import save_file


def open_model(folder: Path) -> Any:
    if not (folder / "adapter_config.json").exists():
        # With no type named, so that a config which rounds the weights is noticed.
        return load(folder).float()
    # PEFT only warns about an adapter tensor that it did not find.
    warnings.filterwarnings("error", ".*missing adapter keys")
    task = peft.PeftConfig.from_pretrained(str(folder)).task_type
    if task == "SEQ_CLS":
        labels = json.loads((folder / "hasten.json").read_text())["labels"]["classes"]
        options = {"num_labels": len(labels), "ignore_mismatched_sizes": True}
        return peft.AutoPeftModelForSequenceClassification.from_pretrained(str(folder), **options).eval()
    base = peft.PeftConfig.from_pretrained(str(folder)).base_model_name_or_path
    if "vision_config" in hf.AutoConfig.from_pretrained(base).sub_configs:
        # As the model card does, since PEFT's own loader would take the text model alone.
        model = load(base, dtype=torch.float32)
        token_count = len(hf.AutoTokenizer.from_pretrained(folder))
        if token_count > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(token_count)
        return peft.PeftModel.from_pretrained(model, str(folder)).eval()
    loader = peft.AutoPeftModelForSeq2SeqLM if task == "SEQ_2_SEQ_LM" else peft.AutoPeftModelForCausalLM
    return loader.from_pretrained(str(folder), dtype=torch.float32).eval()


def main() -> None:
    folder, examples = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
    model = open_model(folder)
    with torch.no_grad():
        _, logits = forward(model, examples)
    head, end_token = model.get_output_embeddings(), hf.AutoTokenizer.from_pretrained(folder).eos_token_id
    findings = {
        "logits": logits,
        "is_tied": torch.tensor(head is not None and torch.equal(head.weight, model.get_input_embeddings().weight)),
        "end_token": torch.tensor(-1 if end_token is None else end_token),
    }
    save_file(findings, folder / "peer.safetensors")


if __name__ == "__main__":
    main()
