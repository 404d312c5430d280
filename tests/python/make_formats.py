"""Writes tests/formats: tiny tokenizers and weight files, each with what transformers or PyTorch makes of it.

Run it with the packages in .ci/requirements.txt, sentencepiece and protobuf: python tests/python/make_formats.py
"""

import io
import json
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import sentencepiece  # type: ignore[import-untyped, unused-ignore]
import tokenizers  # type: ignore[import-untyped, unused-ignore]
import torch
import transformers as hf
from safetensors.torch import save_file

ROOT = Path(__file__).parent.parent.parent
FORMATS = ROOT / "tests" / "formats"
PAIRS = [json.loads(line) for line in (ROOT / "samples" / "fr-en.jsonl").read_text().splitlines()]
FRENCH, ENGLISH = [pair["fr"] for pair in PAIRS], [pair["en"] for pair in PAIRS]
TEXTS = [
    *FRENCH[:2],
    *ENGLISH[:2],
    "",
    "  Two  spaces,\ta tab\nand the end  ",
    "La \ufb01n\u00a0: \u732b\u732b \U0001f642 ? It 's here , is n't it .",
    ">>fra<< Where?",
    "Le</s> train <unk>part <extra_id_1> <mask> [MASK] <sep>",
]
# SentencePiece's own rules take 240 kB. These turn tabs, newlines and hard spaces into spaces, and split a ligature.
RULES = "9\t20\nA\t20\nA0\t20\nFB01\t66 69\n"
NLLB_CODES = ["deu_Latn", "eng_Latn", "fin_Latn", "fra_Latn"]


def train(texts: list[str], size: int, **options: Any) -> bytes:
    model = io.BytesIO()
    with tempfile.NamedTemporaryFile("w", suffix=".tsv") as rules:
        rules.write(RULES)
        rules.flush()
        if "normalization_rule_name" not in options:
            options["normalization_rule_tsv"] = rules.name
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            vocab_size=size,
            character_coverage=1.0,
            minloglevel=2,
            **options,
        )
        # The model records the path of its rules. A name of the same length keeps the message whole.
        return model.getvalue().replace(rules.name.encode(), b"_" * len(rules.name))


def pieces(model: bytes) -> list[str]:
    """Without <unk>, <s> and </s>."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [processor.id_to_piece(index) for index in range(3, len(processor))]


def numbered(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def write(name: str, files: dict[str, Any]) -> Path:
    folder = FORMATS / name
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        text = content if isinstance(content, str | bytes) else json.dumps(content, ensure_ascii=False) + "\n"
        (folder / file).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def record(name: str, files: dict[str, Any], config: dict[str, Any], languages: tuple[str, str] | None = None) -> None:
    folder = write(name, files | {"tokenizer_config.json": config})
    options = {"src_lang": languages[0], "tgt_lang": languages[1]} if languages else {}
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, **options)
    cases = []
    for text in TEXTS:
        target = tokenizer(text_target=text).input_ids
        decoded = [tokenizer.decode(target, skip_special_tokens=skip) for skip in (False, True)]
        cases.append({"text": text, "source": tokenizer(text).input_ids, "target": target, "decoded": decoded})
    pairs = []
    for first, second in [] if languages else [(TEXTS[0], TEXTS[3]), (TEXTS[1], "Yes"), (TEXTS[2], None)]:
        for limit in (12, 13, 200):
            encoded = tokenizer(first, second, truncation=True, max_length=limit, return_token_type_ids=True)
            pairs.append(
                {
                    "texts": [first, second],
                    "max_length": limit,
                    "ids": encoded.input_ids,
                    "second_start": [*encoded.token_type_ids, 1].index(1),
                    "was_truncated": encoded.input_ids != tokenizer(first, second).input_ids,
                }
            )
    # Only BERT reads token types, and Marian and M2M100 take no pairs.
    write(name, {"tokens.json": {"languages": languages, "cases": cases, "pairs": pairs if tokenizer.is_fast else []}})
    print(name, len(tokenizer))


def translators() -> None:
    source, target = train(FRENCH, 80), train(ENGLISH, 70)
    # As in real models, the ids are not in the order of the pieces, and a rare piece has none.
    shared = sorted({*pieces(source), *pieces(target)} - {"ù"})
    vocabulary = numbered(["</s>", "<unk>", *shared, ">>fra<<", "<pad>"])
    assert len(vocabulary) <= 128
    files = {"source.spm": source, "target.spm": target, "vocab.json": vocabulary}
    record("marian", files, {"tokenizer_class": "MarianTokenizer", "source_lang": "fr", "target_lang": "en"})

    model = train(FRENCH + ENGLISH, 120, model_type="bpe")
    vocabulary = numbered(["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces(model))])
    codes = hf.models.m2m_100.tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"]
    config = {"tokenizer_class": "M2M100Tokenizer", "additional_special_tokens": [f"__{code}__" for code in codes]}
    record("m2m100", {"sentencepiece.bpe.model": model, "vocab.json": vocabulary}, config, ("fr", "en"))

    added = {
        str(121 + index): {"content": token, "special": True, "lstrip": token == "<mask>", "normalized": False}
        for index, token in enumerate([*NLLB_CODES, "<mask>"])
    }
    config = {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": NLLB_CODES}
    languages = ("fra_Latn", "eng_Latn")
    record("nllb-pieces", {"sentencepiece.bpe.model": model}, config | {"added_tokens_decoder": added}, languages)
    # Saved with a language that no test asks for.
    hf.AutoTokenizer.from_pretrained(FORMATS / "nllb-pieces", src_lang="deu_Latn").save_pretrained(FORMATS / "nllb")
    saved = {file.name: json.loads(file.read_text()) for file in (FORMATS / "nllb").iterdir()}
    config = {
        key: value for key, value in saved["tokenizer_config.json"].items() if key not in ("is_local", "name_or_path")
    }
    record("nllb", saved, config, languages)
    record("nllb-legacy", saved, config | {"legacy_behaviour": True}, languages)


def others() -> None:
    texts = FRENCH + ENGLISH
    model = train(texts, 110, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, user_defined_symbols=["<sep>"])
    record("t5", {"spiece.model": model}, {"tokenizer_class": "T5Tokenizer", "extra_ids": 4})

    as_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    files: dict[str, Any] = {"tokenizer.model": train(texts, 400, model_type="bpe", **as_llama)}
    record("llama", files, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})

    words = tokenizers.BertWordPieceTokenizer()
    words.train_from_iterator(texts, vocab_size=120, show_progress=False)
    files = {"vocab.txt": "".join(f"{token}\n" for token in sorted(words.get_vocab()))}
    record("bert", files, {"tokenizer_class": "BertTokenizer", "clean_up_tokenization_spaces": True})
    record("bert-cased", files, {"tokenizer_class": "BertTokenizer", "do_lower_case": False})

    for name, tokenizer_class, special in [
        ("gpt2", "GPT2Tokenizer", ["<|endoftext|>"]),
        ("roberta", "RobertaTokenizer", ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]),
    ]:
        merged = tokenizers.ByteLevelBPETokenizer()
        merged.train_from_iterator(texts, vocab_size=320, special_tokens=special, show_progress=False)
        merged.save_model(str(write(name, {})))
        record(name, {}, {"tokenizer_class": tokenizer_class})


class Caller:
    """Unpickling it calls a function, though a harmless one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return print, ("called",)


def repack(source: Path, target: Path, compression: int) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), old.read(name), compression)


def weights() -> None:
    torch.manual_seed(0)
    state = torch.nn.Linear(3, 2).state_dict()
    grid = torch.randn(4, 6)
    state |= {
        "grid": grid,
        "tied": grid,
        "rows": grid[1:3],
        "transposed": grid.t(),
        "transposed_copy": grid.t().contiguous(),
        "sliced": grid.view(2, 2, 6)[:, 1:, 1::2],
        "columns": grid[:, 2:5],
        "positions": torch.arange(5).expand(1, -1),
        "repeated": torch.arange(3).expand(2, -1),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "half": torch.randn(3).half(),
        "brain": torch.randn(2, 2).bfloat16(),
        "double": torch.randn(2).double(),
        "mask": torch.ones(3, 3).tril().bool(),
        "bytes": torch.arange(3, dtype=torch.uint8),
        "scalar": torch.tensor(-1e4),
        "empty": torch.zeros(0, 3),
    }
    folder = write("weights", {})
    save_file(
        {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}, folder / "same.safetensors"
    )
    torch.save(state, folder / "zip.bin")
    torch.save(state, folder / "protocol4.bin", pickle_protocol=4)
    torch.save(state, folder / "legacy.bin", _use_new_zipfile_serialization=False)
    with mock.patch("zipfile.ZIP64_LIMIT", 0):  # As if every size and offset were beyond 4 GB.
        repack(folder / "zip.bin", folder / "zip64.bin", zipfile.ZIP_STORED)
    repack(folder / "zip.bin", folder / "compressed.bin", zipfile.ZIP_DEFLATED)
    torch.save({"weight": grid, "extra": Caller()}, folder / "calls.bin")
    torch.save({"model": {"weight": grid}, "epoch": 3}, folder / "nested.bin")


if __name__ == "__main__":
    shutil.rmtree(FORMATS, ignore_errors=True)
    translators()
    others()
    weights()
