"""The same job in a lean loop of transformers, PEFT and accelerate: padded batches, fused AdamW, a constant rate.

The other benchmarks run this. It writes a line for each step to OUTPUT/metrics.jsonl, as hasten does. Data in a CSV
file is texts and their labels.
"""

import argparse
import csv
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from accelerate import Accelerator

Row = dict[str, Any]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags of `hasten finetune` that every training peer takes."""
    parser = argparse.ArgumentParser(description=description)
    for name in ["--model", "--source", "--target"]:
        parser.add_argument(name, required=True)
    for name in ["--data", "--output"]:
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--prefix", default="")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    for name in ["--max-steps", "--max-length", "--lora-rank"]:
        parser.add_argument(name, type=int)
    parser.add_argument("--dropout", type=float)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--bf16-weights", action="store_true", help="PEFT keeps an adapter in fp32 all the same")
    parser.add_argument("--save", action="store_true")
    return parser.parse_args()


def read_records(data: Path) -> list[Row]:
    with data.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file)) if data.suffix == ".csv" else [json.loads(line) for line in file]


def class_names(job: argparse.Namespace, records: list[Row]) -> list[str]:
    """Empty unless the job is to classify."""
    if job.data.suffix != ".csv":
        return []
    return sorted({record[job.target] for record in records})


def load_model(job: argparse.Namespace, labels: list[str]) -> Any:
    config = hf.AutoConfig.from_pretrained(job.model)
    if job.dropout is not None:
        config.update({key: job.dropout for key in config.to_dict() if "dropout" in key})
    loader = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    if labels:
        loader = hf.AutoModelForSequenceClassification
        config.num_labels = len(labels)
    dtype = torch.bfloat16 if job.bf16_weights else torch.float32
    model = loader.from_pretrained(job.model, config=config, dtype=dtype).train()
    if not job.lora_rank:
        return model
    # Imported here, so that a job without LoRA is not charged for its memory.
    import peft

    adapter = peft.LoraConfig(r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear")
    return peft.get_peft_model(model, adapter)


def encode(job: argparse.Namespace, tokenizer: Any, is_encoder_decoder: bool, row: Row) -> Row:
    source = job.prefix + row[job.source]
    target = row[job.target]
    if is_encoder_decoder:
        return {"input_ids": tokenizer(source).input_ids, "labels": tokenizer(text_target=target).input_ids}
    turn = [{"role": "user", "content": source}]
    prompt = tokenizer(tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)).input_ids
    answer = [*tokenizer(target).input_ids, tokenizer.eos_token_id]
    # hasten keeps what the template writes after the answer's end token, untrained, and the batches must be the same.
    conversation = tokenizer.apply_chat_template([*turn, {"role": "assistant", "content": target}], tokenize=False)
    suffix = tokenizer(conversation.rpartition(tokenizer.eos_token)[2]).input_ids
    input_ids = prompt + answer + suffix
    labels = [-100] * len(prompt) + answer + [-100] * len(suffix)
    return {"input_ids": input_ids[: job.max_length], "labels": labels[: job.max_length]}


def count_flops(model: Any, examples: int, sources: int, targets: int, predictions: int) -> int:
    """Those of the model's own linear layers, forward and backward, on so many tokens. Attention is left out."""

    def rows(name: str) -> int:
        if name.endswith("lm_head"):
            return predictions
        if "pooler" in name or "classifier" in name:
            return examples
        reads_encoder = name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
        return targets if "decoder." in name and not reads_encoder else sources

    layers = [(name, layer.weight) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    return sum((6 if it.requires_grad else 4) * it.numel() * rows(name) for name, it in layers if "lora_" not in name)


def count_work(model: Any, batch: Any) -> dict[str, int]:
    mask = batch["attention_mask"]
    labels = batch["labels"]
    trained = int((labels != -100).sum())
    return {
        "trained_tokens": trained,
        "tokens": int(mask.sum()) + (trained if model.config.is_encoder_decoder else 0),
        "flops": count_flops(model, len(mask), int(mask.sum()), trained, trained),
        "padded_flops": count_flops(model, len(mask), mask.numel(), labels.numel(), labels.numel()),
    }


def main() -> None:
    job = parse_arguments()
    torch.manual_seed(0)
    records = read_records(job.data)
    labels = class_names(job, records)
    tokenizer = hf.AutoTokenizer.from_pretrained(job.model)
    model = load_model(job, labels)
    is_encoder_decoder = model.config.is_encoder_decoder
    collate = hf.DataCollatorWithPadding(tokenizer) if labels else hf.DataCollatorForSeq2Seq(tokenizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    accelerator = Accelerator(cpu=True, mixed_precision="bf16" if job.bf16 else "no")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, job.lr, weight_decay=0.0, fused=True))

    batches = [records[start : start + job.batch_size] for start in range(0, len(records), job.batch_size)]
    with (job.output / "metrics.jsonl").open("a") as metrics:
        for step in range(job.max_steps):
            share = batches[step % len(batches)][accelerator.process_index :: accelerator.num_processes]
            if labels:
                rows = [{**tokenizer(row[job.source]), "labels": labels.index(row[job.target])} for row in share]
            else:
                rows = [encode(job, tokenizer, is_encoder_decoder, row) for row in share]
            start = time.perf_counter()
            batch = collate(rows)
            loss = model(**batch, **({} if labels else {"use_cache": False})).loss
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            line = {"loss": loss.item(), "grad_norm": float(norm), "seconds": time.perf_counter() - start}
            if accelerator.is_main_process:
                print(json.dumps(line | count_work(accelerator.unwrap_model(model), batch)), file=metrics)
    if job.save:
        accelerator.unwrap_model(model).save_pretrained(job.output)
        tokenizer.save_pretrained(job.output)


if __name__ == "__main__":
    main()
