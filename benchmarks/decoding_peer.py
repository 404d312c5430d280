"""Greedy decoding with transformers, in bf16 and in fp32. Usage: decoding_peer.py MODEL PROMPT NEW_TOKENS.

It prints one JSON object. As in `hasten generate`, the time starts at the first new token.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers as hf


class Clock:
    """A streamer, which is given the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decode(name: str, prompt: str, count: int, dtype: Any) -> dict[str, Any]:
    model, clock = hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), Clock()
    inputs = hf.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=count, streamer=clock)
    return {
        "token_ids": tokens[0, inputs.input_ids.shape[1] :].tolist(),
        "tokens_per_second": len(clock.times[2:]) / (clock.times[-1] - clock.times[1]),
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
    }


if __name__ == "__main__":
    types = {"bf16": torch.bfloat16, "fp32": torch.float32}
    print(json.dumps({name: decode(sys.argv[1], sys.argv[2], int(sys.argv[3]), it) for name, it in types.items()}))
