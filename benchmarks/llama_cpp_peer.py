"""Decoding with llama.cpp's own benchmark, from 16-bit weights. It prints the fastest of its settings as JSON.

llama-bench feeds random tokens and chooses none, so it needs no tokenizer, and does a little less than a real run.
Build it on this machine, with GGML_NATIVE=ON: a packaged one may have no vector instructions, and be many times slower.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers as hf

TYPES = {
    "bf16": (torch.bfloat16, gguf.GGMLQuantizationType.BF16),
    "f16": (torch.float16, gguf.GGMLQuantizationType.F16),
}


def write_gguf(model: Any, type_name: str, file: Path) -> None:
    """A Llama's weights. Its queries and keys keep transformers' order of rows, which changes no step's time."""
    config = model.config
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    dtype, stored_type = TYPES[type_name]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        stored_name = names.get_name(name, try_suffixes=[".weight"])
        if parameter.dim() == 1:
            writer.add_tensor(stored_name, parameter.detach().float().numpy())
        else:
            writer.add_tensor(
                stored_name, parameter.detach().to(dtype).view(torch.uint8).numpy(), raw_dtype=stored_type
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(program: Path, file: Path, flash_attention: str, load_mode: str, new_tokens: int) -> float:
    settings = ["--flash-attn", flash_attention, "--load-mode", load_mode, "--threads", str(torch.get_num_threads())]
    work = ["--n-prompt", "0", "--n-gen", str(new_tokens), "--repetitions", "2", "--n-gpu-layers", "0"]
    command = [str(program), "--model", str(file), *settings, *work, "--output", "json"]
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    options = parser.parse_args()
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:

        def speed_with(type_name: str, flash_attention: str, load_mode: str) -> float:
            file = Path(folder) / f"{type_name}.gguf"
            if not file.exists():
                write_gguf(model, type_name, file)
            return tokens_per_second(options.llama_bench, file, flash_attention, load_mode, options.max_new_tokens)

        choices = itertools.product(TYPES, ["off", "on"], ["mmap", "none"])
        speeds = {settings: speed_with(*settings) for settings in choices}
        fastest = max(speeds, key=lambda settings: speeds[settings])
        # On a noisy machine, the best of eight timings is also the luckiest.
        again = speed_with(*fastest)
    settings = "{}, flash attention {}, load mode {}".format(*fastest)
    print(json.dumps({"tokens_per_second": speeds[fastest], "timed_again": again, "settings": settings}))


if __name__ == "__main__":
    main()
