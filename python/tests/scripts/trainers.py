"""Other libraries' trainers on tiny models. It is written for accelerate, and knows nothing of hasten.

Usage: trainers.py FOLDER NAME... [--resume-from FOLDER]. Each trainer trains, evaluates and saves. A new one resumes
from within the first epoch. Their logs go to FOLDER/NAME.json. The global batch is the same on 1, 2 and 3 processes.
"""

import argparse
import json
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{number}" for number in range(40)]
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
# The limit is above the 1 that accelerate takes for "auto" without Trainer.
SGD_OPTIONS = {"learning_rate": 0.3, "weight_decay": 0, "max_grad_norm": 1.5}


def make_tokenizer() -> Any:
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=32, **special)


def make_data(held_out: int = 13, **columns: Callable[[random.Random], Any]) -> dict[str, Any]:
    """13 rows fill no whole batch. With a batch sampler of a library's own, accelerate would then lose real ones."""
    draws = random.Random(0)
    rows = [{name: draw(draws) for name, draw in columns.items()} for _ in range(48 + held_out)]
    return {
        "train_dataset": datasets.Dataset.from_list(rows[:48]),
        "eval_dataset": datasets.Dataset.from_list(rows[48:]),
    }


def text(draws: random.Random) -> str:
    return "".join(f" {word}" for word in draws.choices(WORDS[: draws.randint(5, 40)], k=draws.randint(3, 9)))


def tokens(draws: random.Random) -> list[int]:
    return make_tokenizer()(text(draws)).input_ids


def saved(folder: Path, kind: Any, config: Any) -> str:
    """A folder for this process alone, from which a model loads as a published one does."""
    path = folder / f"model-{os.environ.get('RANK', 0)}"
    torch.manual_seed(0)
    model = kind(config)
    config.architectures = [kind.__name__]
    path.mkdir(parents=True, exist_ok=True)
    config.to_json_file(path / "config.json")
    torch.save(model.state_dict(), path / "pytorch_model.bin")
    make_tokenizer().save_pretrained(path)
    return str(path)


def decoder(folder: Path, kind: Any = transformers.LlamaForCausalLM, **changes: Any) -> Any:
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = kind.config_class(vocab_size=43, num_key_value_heads=2, initializer_range=0.1, **SIZES, **ids, **changes)
    return kind.from_pretrained(saved(folder, kind, config))


def options(folder: Path, **changes: Any) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 6 // PROCESSES,
        "per_device_eval_batch_size": 6 // PROCESSES,
        "gradient_accumulation_steps": 2,
        "max_steps": 6,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
    } | changes


def causal(folder: Path, model: Any = None, **changes: Any) -> Any:
    collator = transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False)
    arguments = transformers.TrainingArguments(**options(folder, **changes))
    model = model or decoder(folder, tie_word_embeddings=True)
    return transformers.Trainer(model, arguments, collator, **make_data(input_ids=tokens))


class SavesOnRankZero(transformers.TrainerCallback):
    def on_step_end(self, arguments: Any, state: Any, _: Any, model: Any, **__: Any) -> None:
        if state.is_world_process_zero:
            torch.save(model.state_dict(), Path(arguments.output_dir, "callback.pt"))


def named_adapter(folder: Path) -> Any:
    """PEFT saves it in a folder of its own."""
    import peft

    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = causal(folder, peft.get_peft_model(decoder(folder), lora, "mine"), load_best_model_at_end=True)
    trainer.add_callback(SavesOnRankZero())
    return trainer


def experts(folder: Path) -> Any:
    """`save_pretrained` renames its weights."""
    model = decoder(folder, transformers.MixtralForCausalLM, num_local_experts=2, num_experts_per_tok=2)
    return causal(folder, model)


def partly_saved(folder: Path) -> Any:
    """Its checkpoints lack the frozen table, and have renamed weights beside it."""
    trainer = experts(folder)
    trainer.model.model.embed_tokens.requires_grad_(False)
    trainer.model._keys_to_ignore_on_save = {"model.embed_tokens.weight"}
    return trainer


def prompt_encoder(folder: Path) -> Any:
    """To save it, rank 0 alone runs its layers, with gradients on."""
    import peft

    config = peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=16, task_type="CAUSAL_LM")
    return causal(folder, peft.get_peft_model(decoder(folder), config))


def injected_adapter(folder: Path) -> Any:
    """The model has a `peft_config`, and yet is saved whole."""
    import peft

    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    return causal(folder, peft.inject_adapter_in_model(lora, decoder(folder)))


def classifier(folder: Path) -> Any:
    """With dropout, a metric and the best checkpoint at the end."""
    kind = transformers.BertForSequenceClassification
    model = kind.from_pretrained(saved(folder, kind, transformers.BertConfig(vocab_size=43, **SIZES)))
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**options(folder, load_best_model_at_end=True)),
        processing_class=make_tokenizer(),
        compute_metrics=lambda it: {"rows": len(it.label_ids), "logit": it.predictions.mean().item()},
        **make_data(input_ids=tokens, label=lambda draws: draws.randint(0, 1)),
    )


def seq2seq(folder: Path) -> Any:
    kind, tokenizer = transformers.T5ForConditionalGeneration, make_tokenizer()
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=43, decoder_start_token_id=0, **sizes)
    model = kind.from_pretrained(saved(folder, kind, config))
    return transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(**options(folder, predict_with_generate=True, generation_max_length=6)),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        processing_class=tokenizer,
        compute_metrics=lambda it: {"rows": len(it.label_ids), "ids": int(it.predictions.clip(min=0).sum())},
        **make_data(input_ids=tokens, labels=tokens),
    )


def sft(folder: Path) -> Any:
    import peft
    import trl

    model, arguments = decoder(folder), trl.SFTConfig(**options(folder, load_best_model_at_end=True))
    lora = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1, task_type="CAUSAL_LM")
    data = make_data(prompt=text, completion=text)
    return trl.SFTTrainer(model, arguments, processing_class=make_tokenizer(), peft_config=lora, **data)


def dpo(folder: Path) -> Any:
    import trl

    data = make_data(prompt=text, chosen=text, rejected=text)
    arguments = trl.DPOConfig(**options(folder))
    return trl.DPOTrainer(decoder(folder), args=arguments, processing_class=make_tokenizer(), **data)


def reward(folder: Path) -> Any:
    import trl

    model = decoder(folder, transformers.LlamaForSequenceClassification, num_labels=1)
    arguments, data = trl.RewardConfig(**options(folder)), make_data(chosen=text, rejected=text)
    return trl.RewardTrainer(model, arguments, processing_class=make_tokenizer(), **data)


def kto(folder: Path) -> Any:
    import trl

    data = make_data(prompt=text, completion=text, label=lambda draws: draws.random() < 0.5)
    arguments = trl.KTOConfig(**options(folder))
    return trl.KTOTrainer(decoder(folder), args=arguments, processing_class=make_tokenizer(), **data)


def grpo(folder: Path) -> Any:
    import trl

    def early_words(completions: list[str], **_: Any) -> list[float]:
        return [float(sum(word in WORDS[:20] for word in completion.split())) for completion in completions]

    arguments = trl.GRPOConfig(**options(folder, num_generations=3, max_completion_length=6, beta=0.1))
    data = make_data(12, prompt=text)
    return trl.GRPOTrainer(decoder(folder), early_words, arguments, processing_class=make_tokenizer(), **data)


def sentences(folder: Path) -> Any:
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import evaluation, losses

    path = saved(folder, transformers.BertModel, transformers.BertConfig(vocab_size=43, **SIZES))
    model, data = library.SentenceTransformer(path, device="cpu"), make_data(12, anchor=text, positive=text)
    held_out = data["eval_dataset"].to_dict()
    return library.SentenceTransformerTrainer(
        model,
        library.SentenceTransformerTrainingArguments(**options(folder)),
        loss=losses.MultipleNegativesRankingLoss(model),
        evaluator=evaluation.EmbeddingSimilarityEvaluator(held_out["anchor"], held_out["positive"], range(12)),
        **data,
    )


def deepspeed_json(folder: Path) -> Any:
    """It needs DeepSpeed, or hasten. `deepspeed_flags` is the same run in Trainer's own terms."""
    automatic = dict.fromkeys(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    optimizer = {"type": "SGD", "params": {"lr": "auto", "weight_decay": 0}}
    config = {"zero_optimization": {"stage": 3}, "optimizer": optimizer, **automatic}
    return causal(folder, deepspeed=config, **SGD_OPTIONS)


def deepspeed_launched(folder: Path) -> Any:
    """The config comes from the launcher, so transformers does not fill in its `auto`."""
    config = {"zero_optimization": {"stage": 2}, "gradient_clipping": "auto", "gradient_accumulation_steps": 2}
    file = folder.with_suffix(f".{os.environ['RANK']}.json")
    file.write_text(json.dumps(config))
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(file)):
        return causal(folder, optim="sgd", **SGD_OPTIONS)


TRAINERS = {
    **{it.__name__: it for it in (causal, experts, classifier, seq2seq, sft, dpo, reward, kto, grpo, sentences)},
    **{it.__name__: it for it in (named_adapter, partly_saved, prompt_encoder, injected_adapter)},
    "bf16": lambda folder: causal(folder, bf16=True),
    "by_length": lambda folder: causal(folder, train_sampling_strategy="group_by_length"),
    "compiled": lambda folder: causal(folder, torch_compile=True, torch_compile_backend="eager"),
    "fsdp_arguments": lambda folder: causal(folder, fsdp=True),
    "deepspeed_json": deepspeed_json,
    "deepspeed_launched": deepspeed_launched,
    "deepspeed_flags": lambda folder: causal(folder, optim="sgd", **SGD_OPTIONS),
}


def run(name: str, folder: Path, checkpoint: Path | None) -> dict[str, Any]:
    transformers.set_seed(0)
    trainer = TRAINERS[name](folder)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.evaluate()
    trainer.save_model(str(folder / "final"))
    trainer.accelerator.wait_for_everyone()
    logs = {
        f"{entry['step']} {key}": value
        for entry in trainer.state.log_history
        for key, value in entry.items()
        if key
        in ("loss", "grad_norm", "eval_loss", "eval_rows", "eval_logit", "eval_ids", "eval_pearson_cosine", "reward")
    }
    accelerator = trainer.accelerator
    return {"logs": logs, "engine": type(accelerator).__module__, "type": accelerator.distributed_type.value}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=TRAINERS)
    parser.add_argument("--resume-from", type=Path, help="only resume, from the checkpoints of another launch")
    parser.add_argument("--no-resume", action="store_true")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    for name in arguments.names:
        results = {} if arguments.resume_from else {"whole": run(name, arguments.folder / name, None)}
        checkpoint = (arguments.resume_from or arguments.folder) / name / "checkpoint-3"
        if not arguments.no_resume:
            results["resumed"] = run(name, arguments.folder / f"{name}-resumed", checkpoint)
        if os.environ.get("RANK", "0") == "0":
            (arguments.folder / f"{name}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
