"""LoRA on a Llama in PyTorch written by hand: stock kernels, packed tokens, and the head on trained tokens only.

It takes peer.py's arguments, and writes the same file.
"""

import json
import time
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from peer import encode, parse_arguments, read_records


class PackedLlama:
    def __init__(self, name: str, rank: int) -> None:
        self.model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        self.adapters = {
            layer: [0.02 * torch.randn(rank, layer.in_features), torch.zeros(layer.out_features, rank)]
            for layer in self.model.model.modules()
            if isinstance(layer, torch.nn.Linear)
        }
        self.trained = [matrix.requires_grad_() for pair in self.adapters.values() for matrix in pair]

    def project(self, layer: Any, state: Any) -> Any:
        down, up = self.adapters[layer]
        return F.linear(state, layer.weight).addmm_(F.linear(state, down), up.T, alpha=2)

    def norm(self, layer: Any, state: Any) -> Any:
        return F.rms_norm(state, layer.weight.shape, layer.weight, self.model.config.rms_norm_eps)

    def attend(self, layer: Any, state: Any, lengths: list[int], cos: Any, sin: Any) -> Any:
        def heads(projection: Any) -> Any:
            return self.project(projection, state).unflatten(1, (-1, layer.head_dim))

        def rotated(tensor: Any) -> Any:
            first, second = tensor.chunk(2, -1)
            return tensor * cos + torch.cat([-second, first], -1) * sin

        operands = [rotated(heads(layer.q_proj)), rotated(heads(layer.k_proj)), heads(layer.v_proj)]
        outputs = []
        for example in zip(*(operand.split(lengths) for operand in operands), strict=True):
            queries, keys, values = (part.transpose(0, 1)[None] for part in example)
            output = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1))
        return self.project(layer.o_proj, torch.cat(outputs).flatten(1))

    def loss(self, ids: Any, targets: Any, lengths: list[int]) -> Any:
        body = self.model.model
        state = body.embed_tokens(ids)
        positions = torch.cat([torch.arange(length) for length in lengths])
        cos, sin = (table[0].unsqueeze(1) for table in body.rotary_emb(state, positions[None]))
        for block in body.layers:
            state = state + self.attend(block.self_attn, self.norm(block.input_layernorm, state), lengths, cos, sin)
            normed = self.norm(block.post_attention_layernorm, state)
            mlp = block.mlp
            inner = F.silu(self.project(mlp.gate_proj, normed)) * self.project(mlp.up_proj, normed)
            state = state + self.project(mlp.down_proj, inner)
        counted = targets != -100
        return F.cross_entropy(self.model.lm_head(self.norm(body.norm, state[counted])), targets[counted])


def main() -> None:
    job = parse_arguments()
    torch.manual_seed(0)
    records = read_records(job.data)
    tokenizer = hf.AutoTokenizer.from_pretrained(job.model)
    model = PackedLlama(job.model, job.lora_rank)
    optimizer = torch.optim.AdamW(model.trained, job.lr, weight_decay=0.0, fused=True)
    batches = [records[start : start + job.batch_size] for start in range(0, len(records), job.batch_size)]
    with (job.output / "metrics.jsonl").open("a") as metrics:
        for step in range(job.max_steps):
            rows = [encode(job, tokenizer, False, record) for record in batches[step % len(batches)]]
            start = time.perf_counter()
            ids = torch.tensor([token for row in rows for token in row["input_ids"]])
            targets = torch.tensor([token for row in rows for token in [*row["labels"][1:], -100]])
            loss = model.loss(ids, targets, [len(row["input_ids"]) for row in rows])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            print(json.dumps({"loss": loss.item(), "seconds": time.perf_counter() - start}), file=metrics)


if __name__ == "__main__":
    main()
