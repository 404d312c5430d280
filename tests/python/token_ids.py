"""Prints transformers' ids as JSON.

Usage: token_ids.py texts MODEL JSON, for a list of texts. Or token_ids.py chat MODEL JSON, for one conversation. Or
token_ids.py old-llama FOLDER, which writes a model whose tokenizer.json has the form that Llama 2 was published in.
"""

import json
import shutil
import sys
from pathlib import Path

import transformers as hf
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


def main() -> None:
    command, name, *rest = sys.argv[1:]
    if command == "old-llama":
        write_old_llama(Path(name))
        return
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    encode = tokenizer if command == "texts" else tokenizer.apply_chat_template
    print(json.dumps(encode(json.loads(rest[0]))["input_ids"]))


if __name__ == "__main__":
    main()
