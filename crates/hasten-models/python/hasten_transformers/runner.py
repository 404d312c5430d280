"""A model's forward pass on a rectangle of examples, each padded on the right."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from _hasten_boundary import engine

from . import dropout
from .architecture import Architecture
from .binding import Binding
from .checkpoint import Checkpoint
from .layout import Layout, is_linear

# The largest logit with which the head is probed. It is beyond any model's soft cap.
PROBED_LOGIT = 64.0
PROBED_LENGTH = 8


class ReachedHead(BaseException):
    """Ends a forward pass whose head hasten computes itself."""


class Runner:
    def __init__(
        self, architecture: Architecture, checkpoint: Checkpoint, options: dict[str, Any], likes: list[Any]
    ) -> None:
        """`likes` have the device, and the types of parameters and of matmuls."""
        dropout.install()
        self.device = likes[0].device
        dtypes = [like.dtype for like in likes]
        self.model = architecture.with_buffers(options["num_labels"], options["dropout"], dtypes[0]).eval()
        layout = Layout(self.model, architecture.is_classifier)
        self.vocab_size = layout.parameters[layout.table].shape[0]
        binding = Binding(layout, options["is_resident"], dtypes, self.device)
        binding.bind_layers()
        binding.bind_tensors(checkpoint.constants)

        self.tolerance = options["tolerance"]
        self.is_classifier = architecture.is_classifier
        self.is_encoder_decoder = options["is_encoder_decoder"]
        self.argument_names = inspect.signature(self.model.forward).parameters.keys()
        self.text_config = self.model.config.get_text_config()
        pad_token = getattr(self.text_config, "pad_token_id", None)
        self.pad_token = pad_token if isinstance(pad_token, int) and 0 <= pad_token < self.vocab_size else None

        self.head = None if layout.head is None else layout.modules[layout.head]
        self.own_head: Callable[[Any], Any] | None = None
        self.on_head: Callable[[Any], Any] = self.run_head
        if self.head is not None:
            self.own_head = None if is_linear(self.head) else self.head.forward
            self.head.forward = lambda hidden_states: self.on_head(hidden_states)
        # What `probe` finds.
        self.is_causal = False
        self.is_changed_by_padding = False
        self.can_pick_rows = False
        self.logit_scale: float | None = None

    def run_head(self, hidden_states: Any) -> Any:
        if self.own_head is not None:
            return self.own_head(hidden_states)
        logits = engine("head", hidden_states)
        bias = getattr(self.head, "bias", None)
        return logits if bias is None else logits + bias.to(logits.dtype)

    def call(self, inputs: dict[str, Any], on_head: Callable[[Any], Any] | None = None) -> Any:
        self.on_head = on_head or self.run_head
        if "use_cache" in self.argument_names:
            inputs = {"use_cache": False, **inputs}
        try:
            return self.model(**inputs, return_dict=True)
        finally:
            self.on_head = self.run_head

    def set_training(self, is_training: bool) -> None:
        if self.model.training != is_training:
            self.model.train(is_training)

    def pad(self, input_ids: Any, mask: Any) -> Any:
        return input_ids.masked_fill(mask == 0, self.pad_token or 0)

    def inputs(self, input_ids: Any, mask: Any, encoder_ids: Any = None, encoder_mask: Any = None) -> dict[str, Any]:
        input_ids = self.pad(input_ids, mask)
        if self.is_encoder_decoder:
            encoder_ids = self.pad(encoder_ids, encoder_mask)
            return {"input_ids": encoder_ids, "attention_mask": encoder_mask, "decoder_input_ids": input_ids}
        # No token of a causal model sees the padding after it. With nothing to mask, attention takes a faster kernel.
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(mask) if self.is_causal else mask}

    def forward(self, is_training: bool, rows: Any, rectangles: list[Any]) -> Any:
        """At `rows` of the flattened rectangle: the head's inputs if hasten can apply the head, or else the logits."""
        self.set_training(is_training)
        inputs = self.inputs(*rectangles)
        if self.logit_scale is None:
            return self.logits(inputs, rows)[0]
        picked = []

        def stop(hidden_states: Any) -> None:
            picked.append(pick_rows(hidden_states, rows))
            raise ReachedHead

        try:
            self.call(inputs, stop)
        except ReachedHead:
            return picked[0] if self.logit_scale == 1 else picked[0] * self.logit_scale
        raise RuntimeError("the model ran its head in a trial, and did not now")

    def logits(self, inputs: dict[str, Any], rows: Any) -> tuple[Any, Any]:
        """The logits at `rows`, and all that the model gave."""
        if self.can_pick_rows:
            outputs = self.call(inputs, lambda hidden_states: self.run_head(pick_rows(hidden_states, rows)[None]))
            return outputs.logits[0], outputs
        outputs = self.call(inputs)
        return pick_rows(outputs.logits, rows), outputs

    def classify(self, is_training: bool, last_tokens: list[int], rectangles: list[Any]) -> Any:
        self.set_training(is_training)
        if not self.is_changed_by_padding:
            return self.classify_together(last_tokens, *rectangles)
        logits = []
        for row, length in enumerate(rectangles[1].sum(1).tolist()):
            unpadded = [rectangle[row : row + 1, :length] for rectangle in rectangles]
            logits.append(self.classify_together(last_tokens, *unpadded))
        return torch.cat(logits)

    def classify_together(self, last_tokens: list[int], input_ids: Any, mask: Any, token_types: Any) -> Any:
        pad_token = self.pad_token
        if pad_token is None:
            # A decoder takes each example's last token that is not padding, so any other token can be that.
            pad_token = min(set(range(len(last_tokens) + 1)) - set(last_tokens))
            self.model.config.pad_token_id = self.text_config.pad_token_id = pad_token
        inputs = {"input_ids": input_ids.masked_fill(mask == 0, pad_token), "attention_mask": mask}
        num_token_types = getattr(self.text_config, "type_vocab_size", 0)
        if "token_type_ids" in self.argument_names and isinstance(num_token_types, int) and num_token_types > 1:
            inputs["token_type_ids"] = token_types
        return self.call(inputs).logits

    def sample_tokens(self, count: int) -> list[int]:
        """Ordinary tokens for a trial. Special ones are at either end of a vocabulary."""
        return [(self.vocab_size // 3 + 3 * index) % self.vocab_size for index in range(count)]

    def probe(self) -> dict[str, bool]:
        """Finds by trial which short cuts leave the model's logits as they are. `runner.rs` has the same fields."""
        found = {} if self.is_classifier else self.probe_logits()
        self.is_changed_by_padding = self.sees_padding()
        return {**found, "sees_padding": self.is_changed_by_padding}

    def sees_padding(self) -> bool:
        """Whether an example's result depends on how far it is padded, as where a convolution looks both ways."""
        tokens = self.sample_tokens(PROBED_LENGTH)
        end_token = getattr(self.text_config, "eos_token_id", None)
        if self.is_classifier and isinstance(end_token, int) and end_token < self.vocab_size:
            # BART's and T5's classifiers read the state at this token.
            tokens.append(end_token)
        results = []
        for padding in (0, 4):
            input_ids = torch.tensor([tokens + [0] * padding], device=self.device)
            mask = (torch.arange(len(tokens) + padding, device=self.device) < len(tokens)).long()[None]
            if self.is_classifier:
                results.append(self.classify_together(tokens[-1:], input_ids, mask, torch.zeros_like(mask)))
            else:
                results.append(self.call(self.inputs(input_ids, mask, input_ids, mask)).logits[:, : len(tokens)])
        return not are_close(results[0], results[1], self.tolerance)

    def probe_logits(self) -> dict[str, bool]:
        tokens = self.sample_tokens(PROBED_LENGTH)
        input_ids = torch.tensor([tokens, tokens[:2] + tokens[:1:-1]], device=self.device)
        mask = torch.ones_like(input_ids)
        inputs = self.inputs(input_ids, mask, input_ids[:1].expand_as(input_ids), mask)
        head_inputs = []

        def record(hidden_states: Any) -> Any:
            head_inputs.append(hidden_states)
            return self.run_head(hidden_states)

        logits = self.call(inputs, record).logits
        # The two examples differ only after their second tokens.
        self.is_causal = are_close(logits[0, :2], logits[1, :2], 1e-5)
        if [hidden_states.shape[:-1] for hidden_states in head_inputs] == [input_ids.shape]:
            self.probe_head(inputs, logits.shape[-1])
        return {
            "gives_logits": self.logit_scale is None,
            "has_plain_head": bool(head_inputs) and not self.own_head,
            "sees_later_tokens": not are_close(logits[0, :2], logits[1, :2], self.tolerance),
        }

    def probe_head(self, inputs: dict[str, Any], vocab_size: int) -> None:
        """Puts known values in the place of the head's output, to see what the model does to them."""
        ramp = torch.linspace(-PROBED_LOGIT, PROBED_LOGIT, vocab_size, device=self.device).bfloat16().float()
        known = torch.stack([ramp, ramp.flip(0), -ramp])[None]
        try:
            logits = self.call(inputs, lambda _: known.clone()).logits
        except RuntimeError:
            # What follows the head needs the whole rectangle.
            return
        self.can_pick_rows = logits.shape == known.shape
        if self.can_pick_rows and self.own_head is None and getattr(self.head, "bias", None) is None:
            scale = float(logits[0, 0, -1]) / PROBED_LOGIT
            if are_close(logits, known * scale, 1e-6):
                self.logit_scale = scale


def pick_rows(values: Any, rows: Any) -> Any:
    return values.flatten(0, 1).index_select(0, rows)


def are_close(first: Any, second: Any, tolerance: float) -> bool:
    """Whether no element differs by more than this share of the largest."""
    first = first.float().nan_to_num(neginf=0.0)
    second = second.float().nan_to_num(neginf=0.0)
    return first.shape == second.shape and bool((first - second).abs().max() <= tolerance * first.abs().max())
