"""Sorting a model's modules and tensors into what hasten makes of them: tables, projections, blocks and the rest."""

import re
from collections import Counter
from typing import Any

import torch
import transformers
from _hasten_boundary import RefusedError

TOWER_NAME = re.compile(r"vision|visual|image|video|audio|speech|sound|vqmodel|talker|token2wav|code2wav")
# Their fused kernels read `out_proj`'s weight and never call it, so PEFT refuses an adapter on it.
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


class Layout:
    """Each tensor has the first of its names. Two instances of one architecture have the same layout."""

    def __init__(self, model: Any, is_classifier: bool) -> None:
        self.model = model
        self.modules: dict[str, Any] = dict(model.named_modules())
        first_names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.head = None if is_classifier else self.find_head()
        self.embeddings = self.find_embeddings()
        self.table = next(f"{path}.weight" for path, module in self.modules.items() if module is self.embeddings)
        first_names[id(self.embeddings.weight)] = self.table
        self.parameters: dict[str, Any] = {first_names[id(parameter)]: parameter for parameter in model.parameters()}
        # Each parameter's names. It has several if it is tied.
        self.names: dict[str, list[str]] = {name: [] for name in self.parameters}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.names[first_names[id(parameter)]].append(name)

        self.towers = self.find_towers()
        self.blocks = self.find_blocks()
        self.classifier_layers = self.find_classifier_layers() if is_classifier else []
        self.projections = self.find_projections()
        self.experts = [path for path in self.modules if self.are_plain_experts(path)]

    def find_head(self) -> str | None:
        """The path of the layer that makes the logits."""
        head = self.model.get_output_embeddings()
        for path, module in self.modules.items():
            is_head = module is head or (head is None and path.endswith("lm_head"))
            if is_head and isinstance(getattr(module, "weight", None), torch.nn.Parameter):
                return path
        return None

    def find_embeddings(self) -> Any:
        """The table that hasten looks tokens up in. If the encoder has its own, it is the one that the head shares."""
        embeddings = input_embeddings(self.model)
        if self.head is None or self.modules[self.head].weight is embeddings.weight:
            return embeddings
        tables = (module for module in self.modules.values() if isinstance(module, torch.nn.Embedding))
        return next((table for table in tables if table.weight is self.modules[self.head].weight), embeddings)

    def find_towers(self) -> list[str]:
        """The models for images and sound within this one, which a text never reaches."""
        towers: list[str] = []
        for path, module in self.modules.items():
            is_tower = isinstance(module, transformers.PreTrainedModel) and TOWER_NAME.search(path)
            holds_table = any(is_within(name, [path]) for name in self.names[self.table])
            if is_tower and not holds_table and not is_within(path, towers):
                towers.append(path)
        return towers

    def find_blocks(self) -> list[str]:
        """The members of the outermost lists of layers."""
        blocks: list[str] = []
        for path, module in self.modules.items():
            if not isinstance(module, torch.nn.ModuleList) or is_within(path, self.towers + blocks):
                continue
            for name, member in module.named_children():
                is_container = isinstance(member, torch.nn.ModuleList | torch.nn.ModuleDict)
                if not is_container and any(True for _ in member.children()):
                    blocks.append(f"{path}.{name}")
        return blocks

    def find_classifier_layers(self) -> list[str]:
        """The layers after the base model, and its pooler, which a checkpoint for another task may lack."""
        base = self.model.base_model_prefix
        owners = {name.rpartition(".")[0]: None for name in self.parameters}
        return [path for path in owners if not is_within(path, [base]) or is_within(path, [f"{base}.pooler"])]

    def find_projections(self) -> list[str]:
        """The linear layers that hasten runs, and that LoRA can adapt."""
        projections = []
        for path, module in self.modules.items():
            if not is_linear(module) or path == self.head or is_within(path, self.towers + self.classifier_layers):
                continue
            own_names = [f"{path}.{name}" for name, _ in module.named_parameters()]
            is_sole_owner = all(name in self.names and self.has_one_owner(name) for name in own_names)
            if is_sole_owner and not self.is_constant(f"{path}.weight") and not self.is_never_called(path):
                projections.append(path)
        # hasten stores all of a model's projections the same way round.
        usual = Counter(is_transposed(self.modules[path]) for path in projections).most_common(1)
        return [path for path in projections if is_transposed(self.modules[path]) == usual[0][0]]

    def are_plain_experts(self, path: str) -> bool:
        """Whether the module is a stack of gated MLPs behind transformers' usual interface, which hasten can run."""
        module = self.modules[path]
        if not hasattr(module, "_apply_gate") or getattr(module, "has_post_expert_norm", False):
            return False
        names = [f"{path}.{name}" for name in ("gate_up_proj", "down_proj")]
        if {f"{path}.{name}" for name, _ in module.named_parameters()} != set(names):
            return False
        is_own = all(self.names.get(name) == [name] and not self.is_constant(name) for name in names)
        return is_own and module.gate_up_proj.numel() == 2 * module.down_proj.numel()

    def has_one_owner(self, name: str) -> bool:
        owners = {id(self.model.get_submodule(alias.rpartition(".")[0])) for alias in self.names[name]}
        return len(owners) == 1

    def is_never_called(self, path: str) -> bool:
        """Whether the layer's parent takes its weight instead."""
        parent_path, _, name = path.rpartition(".")
        parent = self.modules[parent_path]
        if name == "out_proj":
            return self.model.config.model_type in MAMBA_TYPES or isinstance(parent, torch.nn.MultiheadAttention)
        return name == "dt_proj" and hasattr(parent, "x_proj")

    def is_constant(self, name: str) -> bool:
        """Whether a tensor of the state dict is one that training on text never changes."""
        parameter = self.parameters.get(name)
        if parameter is None or not parameter.is_floating_point() or is_within(name, self.towers):
            return True
        # `from_pretrained` makes every parameter that it loads trainable, also one that its class froze.
        may_be_absent = self.model._keys_to_ignore_on_load_missing or []
        return not parameter.requires_grad and any(re.search(pattern, name) for pattern in may_be_absent)

    def block_of(self, name: str) -> int | None:
        """The index of the block that a parameter belongs to. One that several blocks share belongs to none."""
        for index, block in enumerate(self.blocks):
            if all(alias.startswith(f"{block}.") for alias in self.names[name]):
                return index
        return None

    def other_parameters(self) -> list[str]:
        """The trainable parameters that are no table, and belong to no layer that hasten runs."""
        own_layers = {*self.projections, *self.experts}
        tables = (self.table, f"{self.head}.weight")
        return [
            name
            for name in self.parameters
            if name not in tables and name.rpartition(".")[0] not in own_layers and not self.is_constant(name)
        ]


def input_embeddings(model: Any) -> Any:
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    if not isinstance(getattr(embeddings, "weight", None), torch.nn.Parameter):
        raise RefusedError(
            f"{type(model).__name__} has no table of token embeddings. Choose a model that reads tokens."
        )
    return embeddings


def is_within(path: str, ancestors: list[str]) -> bool:
    return any(path == ancestor or path.startswith(f"{ancestor}.") for ancestor in ancestors)


def is_transposed(module: Any) -> bool:
    return isinstance(module, transformers.pytorch_utils.Conv1D)


def is_linear(module: Any) -> bool:
    """Whether the module computes `x Wᵀ + b` and nothing else."""
    is_plain = type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return is_plain or is_transposed(module)
