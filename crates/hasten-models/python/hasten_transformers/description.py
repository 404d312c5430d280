"""What hasten must know of a model before it reads a weight. `description.rs` has the same fields."""

import re
from typing import Any

import torch
import transformers
from _hasten_boundary import RefusedError
from transformers.models.auto import modeling_auto

from .architecture import Architecture
from .layout import Layout, is_transposed

# No layer has this size by chance, so it shows which dimensions count the labels.
MARKED_NUM_LABELS = 7907
POSITION_TABLE_NAME = re.compile(r"(^|\.)(wpe|\w*pos\w*)$")


def describe(architecture: Architecture) -> dict[str, Any]:
    model = architecture.skeleton(MARKED_NUM_LABELS)
    layout = Layout(model, architecture.is_classifier)
    config = model.config.get_text_config(decoder=True)
    is_encoder_decoder = bool(getattr(model.config, "is_encoder_decoder", False)) and not architecture.is_classifier
    if is_encoder_decoder and model.main_input_name != "input_ids":
        raise RefusedError(f"the encoder of {type(model).__name__} reads no text. Choose a model whose encoder does.")

    head = None
    head_name = f"{layout.head}.weight"
    if layout.head is not None:
        head = {"name": head_name, "shape": list(layout.modules[layout.head].weight.shape)}
    max_positions = positive(config, "max_position_embeddings")
    vocab_size, hidden_size = layout.parameters[layout.table].shape
    return {
        "version": transformers.__version__,
        "class_name": type(model).__name__,
        "is_encoder_decoder": is_encoder_decoder,
        "reads_images": type(model).__name__ in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
        "has_layerdrop": architecture.has_layerdrop,
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_heads": positive(config, "num_attention_heads") or 1,
        "max_positions": max_positions,
        "length_limit": length_limit(layout, max_positions),
        "decoder_start_token_id": decoder_start_token(model) if is_encoder_decoder else 0,
        "padding_idx": getattr(layout.embeddings, "padding_idx", None),
        "base_model_prefix": model.base_model_prefix,
        "table_names": [
            layout.table,
            *(name for name in layout.names[layout.table] if name not in (layout.table, head_name)),
        ],
        "head": head,
        "is_head_tied": head is None or head_name in layout.names[layout.table],
        "classifier_layers": sorted(layout.classifier_layers, key=lambda path: counts_labels(layout.modules[path])),
        "blocks": layout.blocks,
        "projections": [describe_projection(layout, path) for path in layout.projections],
        "experts": [describe_experts(layout, path) for path in layout.experts],
        "fan_in_fan_out": any(is_transposed(layout.modules[path]) for path in layout.projections),
        "parameters": [describe_parameter(layout, name) for name in layout.other_parameters()],
        "other_module_names": sorted({path.rpartition(".")[2] for path in layout.modules.keys() - layout.projections}),
        "has_stacked_experts": any(is_stack_of_experts(*each) for each in layout.parameters.items()),
        "block_activations": block_activations(layout, config, hidden_size),
    }


def positive(config: Any, key: str) -> int | None:
    """A config may lack a key, or have a value of it for each layer."""
    try:
        value = getattr(config, key)
    except (AttributeError, RuntimeError):
        return None
    return value if isinstance(value, int) and value > 0 else None


def is_stack_of_experts(name: str, parameter: Any) -> bool:
    return parameter.dim() == 3 and "expert" in name


def counts_labels(module: Any) -> bool:
    return any(MARKED_NUM_LABELS in parameter.shape for parameter in module.parameters(recurse=False))


def describe_projection(layout: Layout, path: str) -> dict[str, Any]:
    module = layout.modules[path]
    rows, columns = module.weight.shape
    return {
        "path": path,
        "in_features": rows if is_transposed(module) else columns,
        "out_features": columns if is_transposed(module) else rows,
        "has_bias": module.bias is not None,
        "block": layout.block_of(f"{path}.weight"),
    }


def describe_experts(layout: Layout, path: str) -> dict[str, Any]:
    module = layout.modules[path]
    num_experts, rows, columns = module.down_proj.shape
    return {
        "path": path,
        "num_experts": num_experts,
        "hidden_size": columns if module.is_transposed else rows,
        "intermediate_size": rows if module.is_transposed else columns,
        "is_transposed": module.is_transposed,
        "block": layout.block_of(f"{path}.down_proj"),
    }


def describe_parameter(layout: Layout, name: str) -> dict[str, Any]:
    is_for_labels = name.rpartition(".")[0] in layout.classifier_layers
    shape = [None if is_for_labels and size == MARKED_NUM_LABELS else size for size in layout.parameters[name].shape]
    return {"name": name, "shape": shape, "block": None if is_for_labels else layout.block_of(name)}


def length_limit(layout: Layout, max_positions: int | None) -> int | None:
    """A model with a table of positions, learnt or computed, can run on no more than that has."""
    if max_positions is None:
        return None
    for path, module in layout.modules.items():
        is_table = isinstance(module, torch.nn.Embedding) and module.num_embeddings >= max_positions
        if is_table and POSITION_TABLE_NAME.search(path):
            # RoBERTa's kin number positions from after the padding token.
            is_offset = module.padding_idx is not None and module.num_embeddings == max_positions
            return max_positions - module.padding_idx - 1 if is_offset else max_positions
    for name, buffer in layout.model.named_buffers():
        if buffer.is_floating_point() and buffer.dim() > 1 and POSITION_TABLE_NAME.search(name):
            return max_positions
    return None


def decoder_start_token(model: Any) -> int:
    """The token that the model itself puts before its labels."""
    config = model.config
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        # mBART's kin start with the labels' last token.
        end = getattr(config, "eos_token_id", None)
        labels = torch.full((1, 2), end if isinstance(end, int) else 0)
        return int(model.prepare_decoder_input_ids_from_labels(labels=labels)[0, 0])
    for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
        if isinstance(token := getattr(config, key, None), int):
            return token
    raise RefusedError("the model's config has no decoder_start_token_id. Add the token that its decoder starts with.")


def block_activations(layout: Layout, config: Any, hidden_size: int) -> int:
    """Roughly the floats that a block keeps for backward, for each token.

    Unfused norms, activations and rotations keep each matrix's output about twice.
    """
    experts_per_token = positive(config, "num_experts_per_tok") or 2
    floats = 0
    for name, parameter in layout.parameters.items():
        if layout.block_of(name) is None:
            continue
        if name.endswith("A_log"):
            # A scan in ordinary operators keeps its whole state, a few times over.
            floats += 4 * parameter.numel() * (1 if parameter.dim() > 1 else 1024)
        elif parameter.dim() == 2:
            floats += sum(parameter.shape)
        elif is_stack_of_experts(name, parameter):
            floats += experts_per_token * sum(parameter.shape[1:])
    return 4 * hidden_size + floats // max(len(layout.blocks), 1)
