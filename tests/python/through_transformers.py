"""The peer of `tests/through_transformers`.

    make FOLDER TYPE...   writes a tiny model of each type, and beside it what transformers computes with it
    score FOLDER...       prints the loss of each saved model or adapter, as transformers and PEFT load it
    types                 prints every type that has a class for text

Each example runs by itself, so that no padding and no other example has a part in what is expected.
"""

import json
import shutil
import sys
import warnings
from pathlib import Path

import tiny_models
import torch
import transformers as hf

FIXTURES = Path(__file__).parent.parent / "fixtures"
EXAMPLES = [
    {"source": [44, 9, 64, 67], "target": [123, 67, 103, 1]},
    {"source": [9], "target": [83, 1]},
    {"source": [21, 114, 36, 87, 70, 88, 12, 58, 65, 102, 39], "target": [87, 46, 88, 81, 37, 25, 77, 72, 1]},
    {"source": [30, 31], "target": [20, 115, 80, 69, 1]},
]
LEARNING_RATE = 0.05
NEW_TOKENS = 8
END = 1


def is_classifier(model):
    return type(model).__name__.endswith("ForSequenceClassification")


def loss_terms(model, example):
    source, target = example["source"], example["target"]
    if is_classifier(model):
        inputs = {"input_ids": torch.tensor([source + target])}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.tensor([[0] * len(source) + [1] * len(target)])
        return torch.nn.functional.cross_entropy(model(**inputs).logits, torch.tensor([len(source) % 3]))[None]
    ids = torch.tensor([source if model.config.is_encoder_decoder else source + target])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    if model.config.is_encoder_decoder:
        logits = model(**inputs, labels=torch.tensor([target])).logits[0]
    else:
        logits = model(**inputs).logits[0, len(source) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="none")


def mean_loss(model):
    return torch.cat([loss_terms(model, example) for example in EXAMPLES]).mean()


def greedy(model, prompt):
    """By the definition, with no cache."""
    start = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else prompt
    tokens = list(start)
    for _ in range(NEW_TOKENS):
        inputs = {"input_ids": torch.tensor([tokens])}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([tokens])}
        logits = model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False).logits
        tokens.append(int(logits[0, -1].argmax()))
        if tokens[-1] == END:
            break
    return tokens[len(start) :]


def load(model_class, folder):
    model, problems = model_class.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    if any(problems.values()):
        raise ValueError(f"{folder}: {problems}")
    return model.eval()


def make(folder, model_type):
    model = tiny_models.make(model_type)
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "t5" / name, folder)

    model = load(type(model), folder)
    expected = {"examples": EXAMPLES, "learning_rate": LEARNING_RATE, "losses": [], "greedy": None}
    if not is_classifier(model):
        with torch.no_grad():
            expected["greedy"] = [greedy(model, example["source"]) for example in EXAMPLES]
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for _ in range(3):
        loss = mean_loss(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected["losses"].append(loss.item())
    (folder / "expected.json").write_text(json.dumps(expected, allow_nan=False))


def score(folder):
    adapter_config = folder / "adapter_config.json"
    base = json.loads(adapter_config.read_text())["base_model_name_or_path"] if adapter_config.exists() else folder
    model = load(getattr(hf, hf.AutoConfig.from_pretrained(base).architectures[0]), base)
    if adapter_config.exists():
        import peft

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            model = peft.PeftModel.from_pretrained(model, folder).get_base_model()
    with torch.no_grad():
        return mean_loss(model).item()


def attempt(function, *arguments):
    """Gives the result, or the exception as a text."""
    try:
        return function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:300]}"


def main(command, *arguments):
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    if command == "make":
        folder, *model_types = arguments
        result = {name: attempt(make, Path(folder, name), name) for name in model_types}
    elif command == "score":
        result = [attempt(score, Path(folder)) for folder in arguments]
    else:
        result = tiny_models.ALL_TYPES
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
