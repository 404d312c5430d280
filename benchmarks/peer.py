"""The same job in a lean loop of transformers, PEFT and accelerate: padded batches, fused AdamW, a constant rate.

compare.py and scale.py run this. It writes a line for each step to OUTPUT/metrics.jsonl, as hasten does.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from accelerate import Accelerator


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["--model", "--source", "--target"]:
        parser.add_argument(name, required=True)
    for name in ["--data", "--output"]:
        parser.add_argument(name, type=Path, required=True)
    for name in ["--batch-size", "--max-steps", "--max-length", "--lora-rank"]:
        parser.add_argument(name, type=int)
    for name in ["--lr", "--dropout"]:
        parser.add_argument(name, type=float)
    parser.add_argument("--prefix", default="")
    parser.add_argument("--bf16", action="store_true")
    return parser.parse_args()


def load_model(job: argparse.Namespace) -> Any:
    config = hf.AutoConfig.from_pretrained(job.model)
    if job.dropout is not None:
        config.update({key: job.dropout for key in config.to_dict() if "dropout" in key})
    loader = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    model = loader.from_pretrained(job.model, config=config, dtype=torch.float32).train()
    if not job.lora_rank:
        return model
    # Imported here, so that a job without LoRA is not charged for its memory.
    import peft

    adapter = peft.LoraConfig(r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear")
    return peft.get_peft_model(model, adapter)


def encode(job: argparse.Namespace, tokenizer: Any, is_encoder_decoder: bool, line: str) -> dict[str, list[int]]:
    row = json.loads(line)
    source, target = job.prefix + row[job.source], row[job.target]
    if is_encoder_decoder:
        return {"input_ids": tokenizer(source).input_ids, "labels": tokenizer(text_target=target).input_ids}
    turn = [{"role": "user", "content": source}]
    prompt = tokenizer(tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)).input_ids
    answer = [*tokenizer(target).input_ids, tokenizer.eos_token_id]
    return {
        "input_ids": (prompt + answer)[: job.max_length],
        "labels": ([-100] * len(prompt) + answer)[: job.max_length],
    }


def main() -> None:
    job = parse_arguments()
    torch.manual_seed(0)
    tokenizer, model = hf.AutoTokenizer.from_pretrained(job.model), load_model(job)
    is_encoder_decoder = model.config.is_encoder_decoder
    collate = hf.DataCollatorForSeq2Seq(tokenizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    accelerator = Accelerator(cpu=True, mixed_precision="bf16" if job.bf16 else "no")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, job.lr, weight_decay=0.0, fused=True))

    with job.data.open(encoding="utf-8") as file:
        lines = list(file)
    batches = [lines[start : start + job.batch_size] for start in range(0, len(lines), job.batch_size)]
    with (job.output / "metrics.jsonl").open("a") as metrics:
        for step in range(job.max_steps):
            share = batches[step % len(batches)][accelerator.process_index :: accelerator.num_processes]
            rows = [encode(job, tokenizer, is_encoder_decoder, line) for line in share]
            start = time.perf_counter()
            loss = model(**collate(rows), use_cache=False).loss
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            line = {"loss": loss.item(), "grad_norm": float(norm), "seconds": time.perf_counter() - start}
            if accelerator.is_main_process:
                print(json.dumps(line), file=metrics)


if __name__ == "__main__":
    main()
