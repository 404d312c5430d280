"""The model's part in generation: the logits after each sequence, as hasten's searches extend and reorder them.

transformers batches prompts by padding them on the left, which some recurrent models take for text, and not every cache
can be reordered. So a trial decides whether the cache is used. Without it each step reads the whole sequences again.
"""

from enum import Enum
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from .runner import Runner, are_close

CACHE_ARGUMENTS = ("cache_params", "state", "cache", "past_key_values")


class CacheUse(Enum):
    """`decoding.rs` has the same."""

    NEVER = "never"
    UNPADDED = "unpadded"
    ALWAYS = "always"


class Decoding:
    """Some sequences that are being generated. Each call runs every block of the decoder once."""

    def __init__(self, runner: Runner, use: str, sequences: list[list[int]], sources: list[list[int]]) -> None:
        self.runner = runner
        self.use = CacheUse(use)
        self.sequences = sequences
        # What the encoder reads for each sequence. Empty if the model has none.
        self.sources = sources
        self.cache_argument = next((name for name in CACHE_ARGUMENTS if name in runner.argument_names), "")
        self.cache: Any = None
        self.mask: Any = None
        self.encoder_mask: Any = None
        self.encoder_states: Any = None

    def prefill(self) -> Any:
        self.runner.set_training(False)
        self.cache = None
        has_one_length = len({len(sequence) for sequence in self.sequences}) == 1
        if self.use is CacheUse.NEVER or (self.use is CacheUse.UNPADDED and not has_one_length):
            return self.read_without_cache()
        input_ids, self.mask = self.rectangle(self.sequences, is_padded_on_left=True)
        return self.read_with_cache(input_ids)

    def decode(self, rows: list[int], tokens: list[int]) -> Any:
        """Each of `tokens` follows the sequence that was in its row."""
        if rows != list(range(len(self.sequences))):
            self.reorder(rows)
        self.sequences = [[*sequence, token] for sequence, token in zip(self.sequences, tokens, strict=True)]
        if self.cache is None:
            return self.prefill() if self.use is CacheUse.ALWAYS else self.read_without_cache()
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        return self.read_with_cache(torch.tensor(tokens, device=self.runner.device)[:, None])

    def crop_to_first_token(self) -> None:
        self.sequences = [sequence[:1] for sequence in self.sequences]
        self.cache = None

    def reorder(self, rows: list[int]) -> None:
        self.sequences = [self.sequences[row] for row in rows]
        if self.sources:
            self.sources = [self.sources[row] for row in rows]
        index = torch.tensor(rows, device=self.runner.device)
        if self.encoder_states is not None:
            self.encoder_states = self.encoder_states[index]
            self.encoder_mask = self.encoder_mask[index]
        if self.use is not CacheUse.ALWAYS:
            self.cache = None
        if self.cache is not None:
            self.cache.reorder_cache(index)
            self.mask = self.mask[index]

    def rectangle(self, sequences: list[list[int]], is_padded_on_left: bool = False) -> tuple[Any, Any]:
        longest = max(map(len, sequences))
        rows = []
        for sequence in sequences:
            padding = [-1] * (longest - len(sequence))
            rows.append(padding + sequence if is_padded_on_left else sequence + padding)
        input_ids = torch.tensor(rows, device=self.runner.device)
        mask = (input_ids >= 0).long()
        return self.runner.pad(input_ids, mask), mask

    def read_without_cache(self) -> Any:
        input_ids, mask = self.rectangle(self.sequences)
        encoder_inputs = self.rectangle(self.sources) if self.sources else ()
        last_rows = torch.arange(len(mask), device=mask.device) * mask.shape[1] + mask.sum(1) - 1
        return self.runner.logits(self.runner.inputs(input_ids, mask, *encoder_inputs), last_rows)[0]

    def read_with_cache(self, input_ids: Any) -> Any:
        """`input_ids` are the tokens that the cache has not seen."""
        count, length = input_ids.shape
        inputs = {"use_cache": True, self.cache_argument: self.cache}
        if not self.sources:
            inputs.update(input_ids=input_ids, attention_mask=self.mask)
            if "position_ids" in self.runner.argument_names:
                inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -length:]
        elif self.encoder_states is None:
            encoder_ids, self.encoder_mask = self.rectangle(self.sources)
            inputs.update(input_ids=encoder_ids, attention_mask=self.encoder_mask, decoder_input_ids=input_ids)
        else:
            encoder_outputs = BaseModelOutput(last_hidden_state=self.encoder_states)
            inputs.update(
                encoder_outputs=encoder_outputs, attention_mask=self.encoder_mask, decoder_input_ids=input_ids
            )

        last_rows = torch.arange(1, count + 1, device=input_ids.device) * length - 1
        logits, outputs = self.runner.logits(inputs, last_rows)
        self.cache = outputs[self.cache_argument]
        if self.sources:
            self.encoder_states = outputs.encoder_last_hidden_state
        return logits


def gives_same_logits(runner: Runner, use: str) -> bool:
    """Whether this use of the cache gives the logits that no cache does. A cache that is unlike most may also raise."""
    if not any(name in runner.argument_names for name in CACHE_ARGUMENTS):
        return False
    tokens = runner.sample_tokens(9)
    if CacheUse(use) is CacheUse.ALWAYS:
        prompts, rows = [tokens[:2], tokens[2:]], [1, 0, 1]
    else:
        prompts, rows = [tokens[:3], tokens[3:6]], [0, 1]

    def two_steps(use: str) -> Any:
        if runner.is_encoder_decoder:
            decoding = Decoding(runner, use, [prompt[:1] for prompt in prompts], prompts)
        else:
            decoding = Decoding(runner, use, prompts, [])
        return torch.cat([decoding.prefill(), decoding.decode(rows, tokens[: len(rows)])])

    return are_close(two_steps(CacheUse.NEVER.value), two_steps(use), runner.tolerance)
