"""What transformers makes of a published model, or of a translator that hasten saved.

Usage: run_real.py numbers MODEL FOLDER, which reads FOLDER/examples.json and a classifier's FOLDER/head.safetensors,
and writes FOLDER/peer.safetensors. Or run_real.py texts MODEL DATA.jsonl SOURCE TARGET BEAMS, which prints the outputs
for the sources, and their scores, as JSON.
"""

import json
import sys
from pathlib import Path

import sacrebleu
import torch
import transformers as hf
from reference import forward, is_classifier, load
from safetensors.torch import load_file, save_file


def write_numbers(name: str, folder: Path) -> None:
    if is_classifier(hf.AutoConfig.from_pretrained(name)):
        model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3).eval()
        if model.load_state_dict(load_file(folder / "head.safetensors"), strict=False).unexpected_keys:
            sys.exit("the head has other names in transformers")
    else:
        model = load(name, dtype=torch.float32)
    loss, logits = forward(model, json.loads((folder / "examples.json").read_text()))
    torch.autograd.backward(loss)
    gradients = {f"gradient.{key}": each.grad for key, each in model.named_parameters() if each.grad is not None}
    save_file({"loss": loss.detach(), "logits": logits.detach(), **gradients}, folder / "peer.safetensors")


def print_texts(name: str, data: Path, source: str, target: str, beams: int) -> None:
    model, tokenizer = load(name, dtype=torch.float32), hf.AutoTokenizer.from_pretrained(name)
    rows, texts = [json.loads(line) for line in data.read_text().splitlines()], []
    for row in rows:
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": row[source]}]
            inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(row[source], return_tensors="pt")
        output = model.generate(**inputs, num_beams=beams, do_sample=False, max_new_tokens=24, min_new_tokens=2)[0]
        new = output[0 if model.config.is_encoder_decoder else inputs.input_ids.shape[1] :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True).strip())
    references = [[row[target] for row in rows]]
    bleu, chrf = sacrebleu.corpus_bleu(texts, references), sacrebleu.corpus_chrf(texts, references)
    print(json.dumps({"text": texts, "bleu": bleu.score, "chrf": chrf.score}))


if __name__ == "__main__":
    if sys.argv[1] == "numbers":
        write_numbers(sys.argv[2], Path(sys.argv[3]))
    else:
        print_texts(sys.argv[2], Path(sys.argv[3]), sys.argv[4], sys.argv[5], int(sys.argv[6]))
