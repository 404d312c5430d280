"""Between the tensors that a model's files store and its parameters, by transformers' own conversions.

Files keep older names, and often a matrix for each expert where the model has one stack. transformers converts a whole
model at once. Here each parameter is converted when it is asked for, so that no process ever holds the whole model.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from _hasten_boundary import engine
from transformers import conversion_mapping, core_model_loading

from .architecture import Architecture
from .layout import Layout, is_within

# Older versions of transformers stored these buffers.
OLD_BUFFERS = [r"rotary_emb\.inv_freq$", r"position_ids$", r"\.masked_bias$"]
# `architecture.py` builds it empty.
TIMM_TOWER = r"\.timm_model\."


@dataclass
class Conversion:
    """Some stored tensors, and what makes one or more of the model's from them."""

    first_target: str
    # `None` if the one stored tensor is only renamed.
    converter: Any
    # Each stored name, with the converter's pattern that it matched.
    sources: list[tuple[str, str]] = field(default_factory=list)

    def run(self, model: Any, read: Callable[[str], Any]) -> dict[str, Any]:
        if self.converter is None:
            return {self.first_target: read(self.sources[0][0])}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.first_target, name, pattern, read(name))
        converted = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


class Checkpoint:
    def __init__(self, architecture: Architecture, shapes: dict[str, list[int]]) -> None:
        self.shapes = shapes
        self.model = architecture.skeleton(num_labels=2)
        self.layout = Layout(self.model, architecture.is_classifier)
        self.is_classifier = architecture.is_classifier
        self.unexpected: list[str] = []
        # By the names of the tensors that they make.
        self.conversions: dict[str, Conversion] = {}
        self.converted_shapes: dict[str, list[int]] = {}
        self.constants: dict[str, Any] = {}
        for conversion in self.match():
            for name, value in conversion.run(self.model, self.placeholder).items():
                self.conversions[name] = conversion
                self.converted_shapes[name] = list(value.shape)

    def placeholder(self, name: str) -> Any:
        return torch.empty(self.shapes[name], device="meta")

    def match(self) -> list[Conversion]:
        """Groups the stored tensors by what they become."""
        transforms = conversion_mapping.get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        expected = self.model.state_dict()
        prefix = self.model.base_model_prefix

        conversions: dict[str, Conversion] = {}
        # Experts are stacked in this order.
        for name in sorted(self.shapes, key=core_model_loading.dot_natural_key):
            target, pattern = core_model_loading.rename_source_key(name, renamings, converters, prefix, expected)
            if target not in expected and name in expected:
                target, pattern = name, None
            if target in expected:
                conversion = conversions.setdefault(target, Conversion(target, by_pattern.get(pattern)))
                conversion.sources.append((name, pattern))
            else:
                self.unexpected.append(name)
        # Saving undoes these, and so keeps the form that the files had.
        self.model._weight_conversions = [transform for transform in transforms if transform.was_used()]
        return list(conversions.values())

    def plan(self) -> dict[str, Any]:
        """Where each parameter comes from. `conversion.rs` has the same fields."""
        layout = self.layout
        first_names = {alias: name for name, aliases in layout.names.items() for alias in aliases}
        renamed: dict[str, str] = {}
        converted: dict[str, Any] = {}
        carried = set() if self.is_classifier else set(self.unexpected)
        for name, conversion in self.conversions.items():
            sources = [source for source, _ in conversion.sources]
            first_name = first_names.get(name, name)
            if layout.is_constant(first_name):
                carried.update(sources)
            elif conversion.converter is not None:
                if name == first_name or first_name not in self.conversions:
                    converted[first_name] = {"target": name, "shape": self.converted_shapes[name], "sources": sources}
            # hasten compares the copies of the table itself, since a head with other values is not tied.
            elif first_name == layout.table or name == first_name:
                renamed[name] = sources[0]
            elif first_name not in self.conversions:
                renamed[first_name] = sources[0]

        excused = [*(self.model._keys_to_ignore_on_load_unexpected or []), *OLD_BUFFERS, TIMM_TOWER]
        unused = [name for name in self.unexpected if not any(re.search(pattern, name) for pattern in excused)]
        return {
            "renamed": renamed,
            "converted": converted,
            "carried": sorted(carried),
            "unused": [] if self.is_classifier else unused,
        }

    def convert(self, name: str) -> Any:
        """One of the model's tensors, with memory of its own."""
        value = self.conversions[name].run(self.model, lambda source: engine("read", source))[name]
        return value.clone(memory_format=torch.contiguous_format)

    def read_constants(self) -> None:
        """Reads the stored buffers and frozen parameters, but for the towers'."""
        layout = self.layout
        aliases = {alias for name, names in layout.names.items() for alias in names if not layout.is_constant(name)}
        for name in self.conversions:
            if name not in aliases and not is_within(name, layout.towers):
                self.constants[name] = self.convert(name)

    def to_stored(self, names: list[str], tensors: list[Any]) -> tuple[list[str], list[Any]]:
        """Parameters, as the files had them. Those that are stored in one tensor must come together."""
        with torch.no_grad():
            stored = core_model_loading.revert_weight_conversion(self.model, dict(zip(names, tensors, strict=True)))
        return list(stored), list(stored.values())
