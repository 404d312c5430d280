"""Greedy decoding with transformers. It prints one JSON object, with an entry for each dtype.

Its flags are those of `hasten generate`, and as there the time starts at the first new token.
"""

import argparse
import json
import tempfile
import time
from typing import Any

import torch
import transformers as hf

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Clock:
    """A streamer, which is given the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def seconds_per_token(self) -> float:
        token_times = self.times[1:]
        return (token_times[-1] - token_times[0]) / (len(token_times) - 1)


def decode(options: argparse.Namespace, dtype: Any, offload_folder: str) -> dict[str, Any]:
    placement = {}
    if options.max_cpu_memory:
        max_memory = {"cpu": options.max_cpu_memory}
        placement = {"device_map": "auto", "max_memory": max_memory, "offload_folder": offload_folder}
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, **placement)

    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    if options.raw:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    else:
        messages = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    clock = Clock()
    lengths = {"max_new_tokens": options.max_new_tokens, "min_new_tokens": options.min_new_tokens}
    tokens = model.generate(**inputs, **lengths, do_sample=False, streamer=clock)
    return {
        "token_ids": tokens[0, inputs.input_ids.shape[1] :].tolist(),
        "tokens_per_second": 1 / clock.seconds_per_token(),
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--raw", action="store_true", help="leave out the chat template")
    parser.add_argument("--max-new-tokens", type=int, required=True)
    parser.add_argument("--min-new-tokens", type=int)
    parser.add_argument("--max-cpu-memory", type=int, metavar="BYTES", help="accelerate offloads the rest to disk")
    parser.add_argument("--dtypes", nargs="+", choices=list(DTYPES), required=True)
    options = parser.parse_args()
    results = {}
    for name in options.dtypes:
        with tempfile.TemporaryDirectory() as offload_folder:
            results[name] = decode(options, DTYPES[name], offload_folder)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
