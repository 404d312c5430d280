"""What transformers makes of a model's tokenizer files."""

import json
import tempfile
from typing import Any

import transformers
from _hasten_boundary import RefusedError

from .architecture import Architecture


def steps(folder: str, architecture: Architecture) -> dict[str, Any] | None:
    """The steps around the vocabulary, as in a tokenizer.json. None if the file's own steps must do."""
    if "auto_map" in transformers.models.auto.tokenization_auto.get_tokenizer_config(folder):
        return None
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, config=architecture.whole_config, trust_remote_code=False
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    parts = {name: getattr(tokenizer.backend_tokenizer, name) for name in ("normalizer", "pre_tokenizer", "decoder")}
    return {name: json.loads(part.__getstate__()) for name, part in parts.items() if part is not None}


def convert(name: str, revision: str | None, runs_own_code: bool) -> Any:
    """A temporary folder with the tokenizer of a Hub id or a folder, as a tokenizer.json."""
    # Where mistral-common is installed, transformers would take its tokenizer, which has no tokenizer.json.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=runs_own_code, mistral_format=False
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise RefusedError(f"{type(tokenizer).__name__} is written in Python, and has no form as a tokenizer.json")
    # Some classes make up a vocabulary when they find no files.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 2:
        raise RefusedError("it finds no vocabulary either")
    # Mistral's own tokenizer starts each text with this token, which the conversion leaves out.
    if str(getattr(tokenizer, "vocab_file", "")).endswith("tekken.json"):
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
        tokenizer.add_bos_token = True
    folder = tempfile.TemporaryDirectory()
    tokenizer.save_pretrained(folder.name)
    return folder
