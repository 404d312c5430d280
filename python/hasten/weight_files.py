"""A model's weights as files that transformers and accelerate also read and write."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ._engine import native

_NAMES = ("model.safetensors", "pytorch_model.bin")


def to_bytes(name: str, size: int | str) -> int:
    """From a number, or a text such as `2GB` or `512MiB`."""
    if isinstance(size, str):
        return 0 if re.fullmatch(r"0+ *[a-zA-Z]*", size) else native.parse_bytes(name, size)
    if not 0 <= size < 2**64:
        raise ValueError(f"{name} is {size}, and must be a number of bytes")
    return int(size)


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to write to, which takes the file's place only once it is whole."""
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def save_file(content: Any, file: Path, is_safetensors: bool) -> None:
    if is_safetensors:
        native.save_tensors(file, list(content.items()))
        return
    with replacing(file) as partial:
        torch.save(content, partial)


def save_weights(state: Mapping[str, torch.Tensor], folder: Path, largest_file: int, is_safetensors: bool) -> None:
    whole = Path(_NAMES[not is_safetensors])
    shards, size = [dict[str, torch.Tensor]()], 0
    for name, tensor in (_untied(state) if is_safetensors else state).items():
        size += tensor.nbytes
        if size > largest_file and shards[-1]:
            shards.append({})
            size = tensor.nbytes
        shards[-1][name] = tensor
    count = len(shards)
    files = (
        [f"{whole.stem}-{at + 1:05}-of-{count:05}{whole.suffix}" for at in range(count)] if count > 1 else [whole.name]
    )
    folder.mkdir(parents=True, exist_ok=True)
    index = f"{whole}.index.json"
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        for file, shard in zip(files, shards, strict=True):
            save_file(shard, Path(staging, file), is_safetensors)
        if count > 1:
            places = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
            total = sum(tensor.nbytes for shard in shards for tensor in shard.values())
            files.append(index)
            with replacing(Path(staging, index)) as partial:
                partial.write_text(
                    json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2) + "\n"
                )
            # Without an index, a mixture of two saves cannot be loaded.
            (folder / index).unlink(missing_ok=True)
        for file in files:
            Path(staging, file).replace(folder / file)
    # A reader could take an earlier save's files for this one's.
    pattern = rf"{whole.stem}(-\d{{5}}-of-\d{{5}})?\{whole.suffix}(\.index\.json)?"
    for path in folder.iterdir():
        if re.fullmatch(pattern, path.name) and path.name not in files:
            path.unlink()


def _untied(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A tied tensor stays under its first name only."""
    first = dict[Any, str]()
    for name, tensor in state.items():
        first.setdefault((tensor.device, tensor.data_ptr() or name, tensor.shape, tensor.stride()), name)
    return {name: state[name] for name in first.values()}


def read_weights(checkpoint: Path) -> dict[str, torch.Tensor]:
    files = open_weights(checkpoint)
    return {name: files.get(name) for name, _ in files.shapes()}


def open_weights(checkpoint: Path) -> native.WeightFiles:
    """From a weight file, an index of several, or a folder that has either."""
    if checkpoint.is_dir():
        usual = [checkpoint / (name + ending) for name in _NAMES for ending in ("", ".index.json")]
        found = [path for path in usual if path.is_file()][:1] or list(checkpoint.glob("*.index.json"))
        if len(found) != 1:
            raise ValueError(f"{checkpoint} has no {' or '.join(_NAMES)}, and not just one index. Name the file.")
        checkpoint = found[0]
    if checkpoint.suffix != ".json":
        return native.WeightFiles([checkpoint])
    index = json.loads(checkpoint.read_text())
    places = index.get("weight_map", index) if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise ValueError(f"{checkpoint} is not an index of weight files: it has no weight_map from names to files")
    return native.WeightFiles([checkpoint.parent / file for file in sorted(set(places.values()))])
