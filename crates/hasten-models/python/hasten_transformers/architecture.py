"""From a model's config to its class in transformers, and to instances of it that hold no weights."""

import copy
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
import transformers
from _hasten_boundary import RefusedError
from transformers.models.auto import modeling_auto

# The auto classes that can predict text. A wrapper with towers comes before the text model that it wraps.
LANGUAGE_MODELS = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
}
CLASSIFIER = "AutoModelForSequenceClassification"
DROPOUT_KEY = re.compile(r"dropout|pdrop")
# A build changes what the whole process shares: PyTorch's hooks, its default type, and the class of towers.
BUILDING = threading.Lock()


class Architecture:
    """A config, and the class that runs it."""

    def __init__(self, folder: str, runs_own_code: bool) -> None:
        self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=runs_own_code)
        self.has_layerdrop = False
        for config in with_sub_configs(self.config):
            self.adapt(config)
        find_class = own_class if runs_own_code else built_in_class
        self.model_class, self.is_classifier = find_class(self.config, folder)
        self.whole_config = self.config
        # A text model's class may stand for a wrapper's model type, and then takes that part of the config.
        if type(getattr(self.config, "text_config", None)) is self.model_class.config_class:
            self.config = self.config.text_config

    def adapt(self, config: Any) -> None:
        # A config could name a kernel on the Hub here, which is code.
        config._attn_implementation = None
        config._experts_implementation = None
        # hasten reads the weights, and gives them as floats.
        vars(config).pop("quantization_config", None)
        for key, value in vars(config).items():
            # Ranks that skipped different layers would make different collectives.
            if key.endswith("layerdrop") and value:
                self.has_layerdrop = True
                setattr(config, key, 0.0)
        # The balance loss is a statistic of the micro-batch, so it would make the split change the result.
        if getattr(config, "output_router_logits", False):
            config.output_router_logits = False
        # Generation asks for a cache. A block that is recomputed must not find its first run in one.
        config.use_cache = False
        # RWKV would divide its weights in place whenever it is evaluated, to keep fp16 in range.
        if getattr(config, "rescale_every", 0):
            config.rescale_every = 0

    def with_vocab_size(self, vocab_size: int) -> "Architecture":
        resized = copy.copy(self)
        resized.config = copy.deepcopy(self.config)
        for config in (resized.config, getattr(resized.config, "text_config", None)):
            for key in ("vocab_size", "decoder_vocab_size"):
                if config is not None and key in vars(config):
                    setattr(config, key, vocab_size)
        return resized

    def skeleton(self, num_labels: int) -> Any:
        """The model with all its tensors on the meta device."""
        with BUILDING, torch.device("meta"):
            return self.construct(num_labels, None, torch.float32)

    def with_buffers(self, num_labels: int, dropout: float | None, dtype: torch.dtype) -> Any:
        """The model with its parameters on the meta device. What no file holds, such as rotary frequencies, is real."""

        def to_meta(module: Any, name: str, parameter: Any) -> Any:
            if parameter.is_meta:
                return parameter
            return torch.nn.Parameter(parameter.to("meta"), requires_grad=parameter.requires_grad)

        with BUILDING, torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
            return self.construct(num_labels, dropout, dtype)

    def construct(self, num_labels: int, dropout: float | None, dtype: torch.dtype) -> Any:
        config = copy.deepcopy(self.config)
        if self.is_classifier:
            config.problem_type = None
            config.num_labels = num_labels
        if dropout is not None:
            for part in with_sub_configs(config):
                for key, value in vars(part).items():
                    if DROPOUT_KEY.search(key) and type(value) in (float, int):
                        # Some configs declare a rate of 0 as an integer, and would refuse a fraction.
                        vars(part)[key] = dropout
        with empty_timm_towers(config):
            return self.model_class._from_config(config, dtype=dtype)


def empty_timm_towers(config: Any) -> AbstractContextManager[Any]:
    """A tower never runs, so Gemma 3n's need not be built, which would take timm and torchvision."""
    class_names = [modeling_auto.MODEL_MAPPING_NAMES.get(part.model_type) for part in with_sub_configs(config)]
    if "TimmWrapperModel" not in class_names:
        return nullcontext()
    # Importing it imports timm where that is installed, which is slow.
    from transformers.models.timm_wrapper.modeling_timm_wrapper import TimmWrapperModel

    return mock.patch.object(TimmWrapperModel, "__init__", transformers.PreTrainedModel.__init__)


def is_built_in(model_type: str) -> bool:
    return model_type in transformers.CONFIG_MAPPING


def with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, transformers.PretrainedConfig):
            yield from with_sub_configs(value)


def was_saved_as_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def built_in_class(config: Any, folder: str) -> tuple[Any, bool]:
    """The model's class in transformers, and whether it is a classifier."""
    model_type = config.model_type
    names = [getattr(modeling_auto, mapping, {}).get(model_type) for mapping in LANGUAGE_MODELS.values()]
    language_models = [name for name in names if name]
    saved_as = [name for name in config.architectures or [] if name in language_models]
    classifier = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)

    # BERT's kin have a causal class too, which sees later tokens unless the config makes it a decoder.
    is_encoder = (model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or model_type == "xlnet") and not any(
        getattr(config, key, False) for key in ("is_decoder", "is_encoder_decoder", "causal")
    )
    if classifier and (was_saved_as_classifier(config) or is_encoder or not language_models):
        return getattr(transformers, classifier), True
    if not language_models:
        raise RefusedError(
            f"transformers has no class of the type {model_type} that predicts text or gives it a label. Choose a "
            "language model or a text encoder."
        )
    return getattr(transformers, (saved_as or language_models)[0]), False


def own_class(config: Any, folder: str) -> tuple[Any, bool]:
    """As `built_in_class`, from the code in the model's repository."""
    auto_map = config.auto_map
    language_models = [name for name in LANGUAGE_MODELS if name in auto_map]
    is_classifier = CLASSIFIER in auto_map and (was_saved_as_classifier(config) or not language_models)
    if not is_classifier and not language_models:
        raise RefusedError(f"the model's auto_map has neither AutoModelForCausalLM nor {CLASSIFIER}, or their like.")
    reference = auto_map[CLASSIFIER if is_classifier else language_models[0]]
    return transformers.dynamic_module_utils.get_class_from_dynamic_module(reference, folder), is_classifier
