"""The real clients against the mock Hub at HF_ENDPOINT, for tests/hub_peers.rs. It prints one JSON value."""

import hashlib
import json
import os
import random
import struct
import sys
from pathlib import Path

# The Hub client reads this when it is imported.
os.environ["HF_HUB_DISABLE_XET"] = "0" if sys.argv[1] == "xet" else "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

import huggingface_hub as hub
from huggingface_hub import errors


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise RuntimeError(f"a client looked for {arguments[0]}")


def sha256(contents):
    return hashlib.sha256(contents).hexdigest()


def download(repo, name, **options):
    return Path(hub.hf_hub_download(repo, name, **options)).read_bytes()


def upload(repo, files, removed=()):
    operations = [hub.CommitOperationAdd(name, contents) for name, contents in files.items()]
    operations += [hub.CommitOperationDelete(name) for name in removed]
    return hub.create_commit(repo, operations, commit_message="Test").oid


def raises(error, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except error:
        return True
    return False


def lfs(pull_request):
    for revision in ["refs/pr/1", pull_request]:
        assert json.loads(download("org/model", "config.json", revision=revision)) == {"pr": 1}
    assert raises(errors.RevisionNotFoundError, download, "org/model", "config.json", revision="v9")
    assert raises(errors.EntryNotFoundError, download, "org/model", "absent.json")
    assert raises(errors.RepositoryNotFoundError, download, "org/typo", "config.json")

    assert hub.whoami()["name"] == "user"
    repo = hub.create_repo("model", private=True).repo_id
    assert hub.create_repo(repo, exist_ok=True).repo_id == "user/model"
    assert raises(errors.HfHubHTTPError, hub.create_repo, "other", token="hf_read")
    assert raises(errors.RepositoryNotFoundError, hub.model_info, repo, token=False)
    hub.auth_check(repo, write=True)
    assert raises(errors.HfHubHTTPError, hub.auth_check, repo, write=True, token="hf_read")
    files = {"a b/ü.txt": b"text", "whole.bin": b"whole", "parts.bin": random.Random(0).randbytes(100_000)}
    first = upload(repo, files)
    assert upload(repo, files) == first
    upload(repo, {}, removed=["whole.bin"])
    assert not hub.file_exists(repo, "whole.bin")
    assert {name: download(repo, name, revision=first) for name in files} == files

    import datasets

    # The dataset viewer is on a host of its own.
    datasets.config.USE_PARQUET_EXPORT = False
    rows = {"train": [{"text": f"row {index}"} for index in range(20)], "test": [{"text": "last"}]}
    splits = datasets.DatasetDict({split: datasets.Dataset.from_list(rows[split]) for split in rows})
    splits.push_to_hub("user/rows", private=True, num_shards={"train": 4, "test": 1})
    assert {split: loaded.to_list() for split, loaded in datasets.load_dataset("user/rows").items()} == rows
    hub.snapshot_download("user/rows", repo_type="dataset")
    tree = hub.list_repo_tree("user/rows", repo_type="dataset", recursive=True)
    listing = {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}
    return {"weights": sha256(download("org/model", "model.safetensors")), "listing": listing}


def cached():
    folder = Path(hub.snapshot_download("user/rows", repo_type="dataset", local_files_only=True))
    listing = {file.path: file.size for file in hub.get_cached_repo_tree("user/rows", repo_type="dataset")}
    assert all((folder / path).stat().st_size == size for path, size in listing.items())
    return listing


def xet():
    generator = random.Random(0)
    # Floats, text and noise each suit another compression.
    floats = struct.pack("<300000f", *(generator.gauss(0, 0.02) for _ in range(300_000)))
    text = " ".join(str(generator.randrange(50)) for _ in range(300_000)).encode()
    noise = generator.randbytes(600_001)
    files = {"model.safetensors": floats + text + noise, "edited.safetensors": noise + b"edit" + floats + text + floats}
    repo = hub.create_repo("xet", private=True).repo_id
    # Apart, as hf_xet chooses one compression for each upload.
    for index, part in enumerate([floats, text, noise]):
        upload(repo, {f"part-{index}.bin": part})
    upload(repo, {**files, "config.json": b"{}"})
    assert {name: download(repo, name) for name in files} == files
    digests = {name: sha256(contents) for name, contents in files.items()}
    return {**digests, "from the mock": sha256(download("org/model", "model.safetensors"))}


def pushed(commit, folder):
    import peft
    import torch
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    inputs = transformers.AutoTokenizer.from_pretrained("user/lora")("Hello there", return_tensors="pt")
    full = load("user/full", revision=commit)(**inputs).logits
    torch.testing.assert_close(full, load(f"{folder}/full")(**inputs).logits, rtol=0, atol=0)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("user/lora")(**inputs).logits
    torch.testing.assert_close(adapted, load(f"{folder}/merged")(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(adapted, full, atol=1e-3)
    return {
        "private": [hub.model_info(repo).private for repo in ["user/full", "user/lora"]],
        "main": load("user/full").config.model_type,
        "base of the card": hub.ModelCard.load("user/lora").data.base_model,
    }


sys.addaudithook(stay_on_loopback)
print(json.dumps({"lfs": lfs, "cached": cached, "xet": xet, "pushed": pushed}[sys.argv[1]](*sys.argv[2:])))
