"""Prints transformers' ids as JSON.

Usage: token_ids.py texts MODEL JSON, for a list of texts. Or token_ids.py chat MODEL JSON, for one conversation. Or
token_ids.py old-llama FOLDER, which writes a model whose tokenizer.json has the form that Llama 2 was published in. Or
token_ids.py families FOLDER JSON, which writes a folder for each family and tokenizer class, and gives the texts' ids
by its name.
"""

import json
import shutil
import sys
from pathlib import Path

import transformers as hf
from make_families import FAMILIES
from tokenizers import Tokenizer, normalizers

TESTS = Path(__file__).parents[1]
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}{{ '\\n' }}{% endfor %}"


def write_old_llama(folder: Path) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(TESTS / "formats/llama", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    backend.pre_tokenizer = None
    backend.save(str(folder / "tokenizer.json"))
    config = json.loads((TESTS / "fixtures/llama2/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": len(tokenizer)}))
    shutil.copy(TESTS / "formats/llama/tokenizer.model", folder)


def ids_of_each_family(root: Path, texts: list[str]) -> dict[str, list[list[int]]]:
    """Each file's steps are not those that its class would build."""
    write_old_llama(root / "llama")
    byte_level = Path(hf.utils.cached_file("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    files = dict.fromkeys(
        ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "PreTrainedTokenizerFast"], byte_level
    )
    files["LlamaTokenizer"] = root / "llama/tokenizer.json"
    ids = {}
    for family in [*FAMILIES, "mistral", "qwen2", "qwen3"]:
        for tokenizer_class, file in files.items():
            if family.startswith("qwen") and file != byte_level:
                continue
            folder = root / f"{family}-{tokenizer_class}"
            folder.mkdir()
            shutil.copy(TESTS / "fixtures" / family / "config.json", folder)
            shutil.copy(file, folder / "tokenizer.json")
            (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
            ids[folder.name] = hf.AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False)["input_ids"]
    return ids


def main() -> None:
    command, name, *rest = sys.argv[1:]
    if command == "old-llama":
        write_old_llama(Path(name))
        return
    if command == "families":
        print(json.dumps(ids_of_each_family(Path(name), json.loads(rest[0]))))
        return
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    encode = tokenizer if command == "texts" else tokenizer.apply_chat_template
    print(json.dumps(encode(json.loads(rest[0]))["input_ids"]))


if __name__ == "__main__":
    main()
