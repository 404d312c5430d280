"""transformers at its best, in a process of its own. It answers each line of JSON on stdin with one on stdout.

One process serves many requests, because importing transformers takes longer than most of them.
"""

import gc
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from decoding_peer import Clock
from harness.jobs import LEARNING_RATE
from harness.processes import Json

from . import attention, lora
from .jobs import CONFIGS, DECODERS, EOS, PAD, Job, Workspace, to_ids

IGNORED = -100
MODEL_CLASSES = {
    "llama": hf.LlamaForCausalLM,
    "wide": hf.LlamaForCausalLM,
    "hybrid": hf.Qwen3_5ForCausalLM,
    "t5": hf.T5ForConditionalGeneration,
    "bert": hf.BertForSequenceClassification,
}


class Peer:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.device = torch.device("cpu" if workspace.simulate else "cuda")
        # The small mode traces the same graphs, and spares the minutes that Inductor takes on a CPU.
        self.backend = "aot_eager" if workspace.simulate else "inductor"
        self.cpu_kernels = attention.register_cpu_kernels() if workspace.simulate else None
        self.on_gpu = self.device.type == "cuda"
        hf.AttentionInterface.register("varlen", attention.varlen_attention)

    def make_models(self) -> Json:
        torch.manual_seed(0)
        for name in CONFIGS:
            folder = self.workspace.model(name)
            with self.device:
                model = MODEL_CLASSES[name](hf.AutoConfig.from_pretrained(folder))
            if name in DECODERS:
                # As they are published.
                model.to(torch.bfloat16)
            if name == "llama":
                lora.save_random_adapter(model, folder, self.workspace.adapter)
            model.save_pretrained(folder)
        return {
            "device": torch.cuda.get_device_name() if self.on_gpu else "simulated",
            "torch": torch.__version__,
            "transformers": hf.__version__,
        }

    def load(self, name: str, dtype: Any, *, packed: bool = False, dropout: bool = True) -> Any:
        folder = self.workspace.model(name)
        config = hf.AutoConfig.from_pretrained(folder)
        if not dropout:
            config.update({key: 0.0 for key, rate in config.to_dict().items() if "dropout" in key and rate})
        options = {"dtype" if has_dtype_argument() else "torch_dtype": dtype}
        if packed:
            options["attn_implementation"] = "varlen"
        return MODEL_CLASSES[name].from_pretrained(folder, config=config, **options)

    def train(self, job: Json, steps: int, compiled: bool, dropout: bool, timed: bool) -> Json:
        """The first pass over the batches gives the losses. The second is timed, when all is compiled and cached."""
        left_over = torch.cuda.memory_allocated() if self.on_gpu else 0
        trainer = Trainer(self, Job(**job), compiled, dropout)
        batches = trainer.batches[:steps]
        results = [trainer.step(batch) for batch in batches]
        answer = {
            "losses": [loss.item() for loss, _ in results],
            "grad_norms": [norm.item() for _, norm in results],
            "trained_tokens": [int((batch["labels"] != IGNORED).sum()) for batch in batches],
            "attention": trainer.model.config._attn_implementation,
        }
        if not timed:
            return answer
        if self.on_gpu:
            # The compiler's trials are no part of a step.
            torch.cuda.reset_peak_memory_stats()
        start = self.clock()
        for batch in batches[1:]:
            trainer.step(batch)
        seconds = (self.clock() - start) / (len(batches) - 1)
        peak_memory = torch.cuda.max_memory_allocated() - left_over if self.on_gpu else None
        return answer | {"seconds": seconds, "peak_memory": peak_memory}

    def decode(self, compiled: bool) -> Json:
        model = self.load("llama", torch.bfloat16).to(self.device).eval()
        prompt = torch.tensor([self.workspace.prompt()], device=self.device)
        count = self.workspace.new_tokens
        options: Json = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": EOS}
        if compiled:
            # With a static cache, transformers compiles the step, and by default replays it as a CUDA graph.
            config = hf.CompileConfig() if self.on_gpu else hf.CompileConfig(backend=self.backend, mode=None)
            config._compile_all_devices = True
            options |= {"cache_implementation": "static", "compile_config": config}
            # Every step then has one shape, so cuDNN's attention needs only one plan.
            torch.backends.cuda.enable_cudnn_sdp(True)
        # The first run compiles, and the second may still record graphs.
        for _ in range(3 if compiled else 2):
            clock = Clock()
            tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **options)
        return {
            "token_ids": tokens[0, prompt.size(1) :].tolist(),
            "seconds": clock.seconds_per_token(),
        }

    def clock(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def reset(self) -> None:
        """Leaves the device's memory to hasten, and starts each request alike."""
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        # cuDNN's attention builds a plan for each new shape, which ragged batches and a growing cache never repay.
        torch.backends.cuda.enable_cudnn_sdp(False)


class Trainer:
    """One job's model, optimizer and batches."""

    def __init__(self, peer: Peer, job: Job, compiled: bool, dropout: bool) -> None:
        self.device = peer.device
        # The flash operator takes no bias, which T5 needs. BERT takes an attention function from transformers 5 on.
        self.packed = job.model != "t5" and getattr(MODEL_CLASSES[job.model], "_supports_attention_backend", False)
        self.kind = job.model

        # As in hasten, trained weights are in fp32 unless the job is in pure bf16, and frozen ones are in bf16.
        dtype = torch.bfloat16 if job.lora or job.precision == "pure-bf16" else torch.float32
        self.model = peer.load(job.model, dtype, packed=self.packed, dropout=dropout)
        if job.lora:
            lora.attach_adapter(self.model, peer.workspace.adapter)
        self.model.to(self.device).train()
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, LEARNING_RATE, weight_decay=0.0, fused=True)

        records = peer.workspace.read_batches(job.model)
        # One bound for all batches, or each new one would be compiled.
        self.longest = max(len(to_ids(record["source"])) for batch in records for record in batch)
        self.batches = [self.collate(batch) for batch in records]

        self.head_loss: Callable[[Any, Any, Any], Any] = head_loss
        if compiled:
            # Block by block, as torchtitan does: the blocks share their code, so it compiles in a fraction of the time.
            for module in self.model.modules():
                if type(module).__name__ in ["LlamaDecoderLayer", "T5Block", "BertLayer"]:
                    module.compile(backend=peer.backend, dynamic=not self.packed)
            self.head_loss = torch.compile(head_loss, backend=peer.backend, dynamic=False)

    def collate(self, records: list[Json]) -> Json:
        """The batch is on the device before the clock starts."""
        sources = [to_ids(record["source"]) for record in records]
        batch: Json
        if self.packed:
            batch = {
                "input_ids": [[token for source in sources for token in source]],
                "position_ids": [[position for source in sources for position in range(len(source))]],
                "cu_seq_lens_q": [0, *itertools.accumulate(len(source) for source in sources)],
            }
        else:
            batch = {"input_ids": pad(sources, PAD), "attention_mask": pad([[1] * len(it) for it in sources], 0)}

        if self.kind == "llama":
            batch["labels"] = [token for source in sources for token in [*source[1:], IGNORED]]
        elif self.kind == "t5":
            batch["labels"] = pad([[*to_ids(record["target"]), EOS] for record in records], IGNORED)
        else:
            batch["labels"] = [int(record["target"].removeprefix("class-")) for record in records]
        return {
            name: torch.tensor(rows, dtype=torch.int32 if name == "cu_seq_lens_q" else torch.int64, device=self.device)
            for name, rows in batch.items()
        }

    def loss(self, batch: Json) -> Any:
        if not self.packed:
            return self.model(**batch, **({"use_cache": False} if self.kind == "t5" else {})).loss
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"} | {"max_length_q": self.longest}
        if self.kind == "llama":
            hidden = self.model.model(**inputs, use_cache=False).last_hidden_state[0]
            return self.head_loss(hidden, self.model.lm_head.weight, batch["labels"])
        # transformers would pool only the row's first token, and here each example has one.
        hidden = self.model.bert(**inputs, token_type_ids=torch.zeros_like(batch["input_ids"])).last_hidden_state[0]
        pooled = self.model.bert.pooler(hidden[batch["cu_seq_lens_q"][:-1]].unsqueeze(1))
        return F.cross_entropy(self.model.classifier(self.model.dropout(pooled)).float(), batch["labels"])

    def step(self, batch: Json) -> tuple[Any, Any]:
        """Returns the loss and the gradient's norm as tensors, so that it never waits for the device."""
        with torch.autocast(self.device.type, torch.bfloat16):
            loss = self.loss(batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach(), norm


def head_loss(hidden: Any, weight: Any, labels: Any) -> Any:
    """transformers' own loss, in one function with the head, so that the compiler need not keep fp32 logits."""
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, ignore_index=IGNORED)


def pad(rows: list[list[int]], filler: int) -> list[list[int]]:
    longest = max(len(row) for row in rows)
    return [row + [filler] * (longest - len(row)) for row in rows]


def has_dtype_argument() -> bool:
    major, minor = hf.__version__.split(".")[:2]
    return (int(major), int(minor)) >= (4, 56)


def main() -> None:
    # Whatever a library prints goes to the log, and not among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    hf.logging.disable_progress_bar()
    peer = Peer(Workspace(Path(sys.argv[1]), simulate="--simulate" in sys.argv))
    peer.reset()
    for line in sys.stdin:
        request = json.loads(line)
        answer = getattr(peer, request["method"])(**request["arguments"])
        peer.reset()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
