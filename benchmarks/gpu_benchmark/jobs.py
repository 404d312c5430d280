"""What both sides run: the models' shapes, a tokenizer, and ragged data."""

import itertools
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

from harness.jobs import write_jsonl
from harness.processes import Json

PAD = 0
EOS = 1
UNKNOWN = 2
CLASSES = 8
LORA_RANK = 16

# The published configs of Llama 3.2 1B, T5-base and BERT-base, apart from the special tokens.
CONFIGS: dict[str, Json] = {
    "llama": {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": EOS,
    },
    "t5": {
        "vocab_size": 32128,
        "d_model": 768,
        "d_ff": 3072,
        "d_kv": 64,
        "num_layers": 12,
        "num_heads": 12,
        "dropout_rate": 0.1,
        "decoder_start_token_id": PAD,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
    },
    "bert": {
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "pad_token_id": PAD,
        "id2label": {str(label): f"class-{label}" for label in range(CLASSES)},
    },
}
# Four of Llama 3.1 8B's blocks. The vocabulary is cut too, so that the head, which stays in bf16, keeps its share.
CONFIGS["wide"] = CONFIGS["llama"] | {
    "model_type": "llama",
    "vocab_size": 16384,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "head_dim": 128,
}
# Qwen3.5-0.8B, three quarters of whose layers are recurrent.
CONFIGS["hybrid"] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "eos_token_id": EOS,
}
DECODERS = ["llama", "wide", "hybrid"]
_TINY_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY_CONFIGS: dict[str, Json] = {
    "llama": {"vocab_size": 512, **_TINY_BLOCKS, "num_key_value_heads": 2, "head_dim": 16},
    "t5": {"vocab_size": 512, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "num_heads": 4},
    "bert": {"vocab_size": 512, **_TINY_BLOCKS},
}
TINY_CONFIGS["wide"] = TINY_CONFIGS["llama"]
_TINY_RECURRENCE = {f"linear_num_{kind}_heads": 2 for kind in ["key", "value"]}
_TINY_RECURRENCE |= {f"linear_{kind}_head_dim": 8 for kind in ["key", "value"]}
TINY_CONFIGS["hybrid"] = TINY_CONFIGS["llama"] | _TINY_RECURRENCE | {"num_hidden_layers": 4}
# The examples of a step, and the tokens in each of its columns.
BATCHES = dict.fromkeys(DECODERS, (16, 8192)) | {"t5": (64, 4096), "bert": (64, 8192)}
TINY_BATCH = (4, 96)
COLUMNS = {model: ["source"] for model in CONFIGS} | {"t5": ["source", "target"]}


@dataclass(frozen=True)
class Job:
    name: str
    model: str
    lora: bool = False
    precision: str = "bf16"
    quantize: str | None = None


@dataclass(frozen=True)
class Targets:
    """Ratios to the peer."""

    least_speed: float | None = None
    most_memory: float | None = None


LLAMA_LORA = Job("llama-lora", "llama", lora=True)
LLAMA_QLORA = replace(LLAMA_LORA, name="llama-qlora", quantize="nf4")
LLAMA_FULL = Job("llama-full", "llama")
LLAMA_DECODING = Job("llama-decoding", "llama")
WIDE_BF16 = Job("wide-bf16", "wide")
WIDE_FP8 = Job("wide-fp8", "wide", precision="fp8")
LLAMA_PURE = Job("llama-pure-bf16", "llama", precision="pure-bf16")
HYBRID_FULL = Job("hybrid-full", "hybrid")
T5_FULL = Job("t5-full", "t5")
BERT_FULL = Job("bert-full", "bert")

# By the job, and by whether the peer is compiled.
TARGETS = {
    (LLAMA_LORA, False): Targets(least_speed=1.8, most_memory=0.5),
    (LLAMA_LORA, True): Targets(least_speed=1.4, most_memory=0.7),
    (LLAMA_FULL, False): Targets(least_speed=1.4, most_memory=0.5),
    (LLAMA_FULL, True): Targets(least_speed=1.15, most_memory=0.7),
    (LLAMA_DECODING, False): Targets(least_speed=4),
}


@dataclass(frozen=True)
class Workspace:
    """The scratch folder that holds the models and the data, and their size."""

    folder: Path
    simulate: bool

    @property
    def steps(self) -> int:
        return 4 if self.simulate else 12

    @property
    def new_tokens(self) -> int:
        return 8 if self.simulate else 256

    @property
    def adapter(self) -> Path:
        return self.folder / "adapter"

    def model(self, model: str) -> Path:
        return self.folder / model

    def data(self, model: str) -> Path:
        return self.folder / f"{model}.jsonl"

    def config(self, model: str) -> Json:
        return {"model_type": model} | CONFIGS[model] | (TINY_CONFIGS[model] if self.simulate else {})

    def batch(self, model: str) -> tuple[int, int]:
        return TINY_BATCH if self.simulate else BATCHES[model]

    def prompt(self) -> list[int]:
        return list(range(UNKNOWN + 1, UNKNOWN + 33))

    def write_inputs(self) -> None:
        """Everything but the weights."""
        for model in CONFIGS:
            config = self.config(model)
            self.model(model).mkdir()
            (self.model(model) / "config.json").write_text(json.dumps(config))
            write_tokenizer(self.model(model), config["vocab_size"])
            write_jsonl(self.data(model), self.make_records(model))

    def make_records(self, model: str) -> list[Json]:
        chance = random.Random(0)
        examples, tokens = self.batch(model)
        # Zipf's law gives a random model something to learn, so that a wrong update shows in the next loss.
        vocabulary = range(UNKNOWN + 1, self.config(model)["vocab_size"])
        frequencies = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))
        records: list[Json] = []
        for _ in range(self.steps):
            batch: list[Json] = [{} for _ in range(examples)]
            for column in COLUMNS[model]:
                for record, length in zip(batch, ragged_lengths(chance, examples, tokens), strict=True):
                    ids = chance.choices(vocabulary, cum_weights=frequencies, k=length)
                    # Only a plain text may spell its end token. Each side adds a target's itself.
                    if model in DECODERS:
                        ids[-1] = EOS
                    record[column] = to_text(ids[:-1] if column == "target" else ids)
            if model == "bert":
                for record in batch:
                    record["target"] = f"class-{chance.randrange(CLASSES)}"
            records += batch
        return records

    def read_batches(self, model: str) -> list[list[Json]]:
        records = [json.loads(line) for line in self.data(model).read_text().splitlines()]
        examples, _ = self.batch(model)
        return [records[start : start + examples] for start in range(0, len(records), examples)]


def ragged_lengths(chance: random.Random, examples: int, tokens: int) -> list[int]:
    """Log-normal lengths that add up to `tokens`. The limits keep them within the models' positions."""
    weights = [min(max(chance.lognormvariate(0, 0.6), 0.25), 3) for _ in range(examples)]
    ends = [round(tokens * weight / sum(weights)) for weight in itertools.accumulate(weights)]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def to_text(ids: list[int]) -> str:
    """A word spells its id. All have one width, or a special token would match inside a longer word."""
    return " ".join(f"w{token:06}" for token in ids)


def to_ids(text: str) -> list[int]:
    return [int(word[1:]) for word in text.split()]


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    vocab = {to_text([token]): token for token in range(vocab_size)}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": to_text([UNKNOWN])},
    }
    special = {"pad_token": to_text([PAD]), "eos_token": to_text([EOS]), "unk_token": to_text([UNKNOWN])}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | special))
