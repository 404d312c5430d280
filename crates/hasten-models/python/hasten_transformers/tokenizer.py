"""Having transformers convert a tokenizer whose files hasten cannot read."""

import tempfile
from typing import Any

import transformers
from _hasten_boundary import RefusedError


def convert(name: str, runs_own_code: bool) -> Any:
    """A temporary folder with the tokenizer of a Hub id or a folder, as a tokenizer.json."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=runs_own_code)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise RefusedError(f"{type(tokenizer).__name__} is written in Python, and has no form as a tokenizer.json")
    # Some classes make up a vocabulary when they find no files.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 2:
        raise RefusedError("it finds no vocabulary either")
    folder = tempfile.TemporaryDirectory()
    tokenizer.save_pretrained(folder.name)
    return folder
