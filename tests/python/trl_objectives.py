"""Trains as hasten has just done, with TRL's own trainers or for distillation in plain PyTorch.

It takes a JSON list of runs, and prints each step's loss and gradient norm for each.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
import torch
import transformers as hf
import trl
from torch.nn import functional
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

Run = dict[str, Any]
Steps = list[dict[str, float]]


def read_lines(path: str) -> list[Any]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def load_model(run: Run) -> Any:
    model = hf.AutoModelForCausalLM.from_pretrained(run["model"], dtype=torch.float32)
    # The adapter is hasten's own start, so that both sides have the same random matrices.
    return peft.PeftModel.from_pretrained(model, run["adapter"], is_trainable=True) if run.get("adapter") else model


def load_tokenizer(run: Run) -> Any:
    tokenizer = hf.AutoTokenizer.from_pretrained(run["model"])
    tokenizer.pad_token = tokenizer.eos_token
    # The fixtures start each text with a token that their configs do not name, and ORPO's trainer adds it by name.
    tokenizer.bos_token = tokenizer.convert_ids_to_tokens(tokenizer("").input_ids[0])
    return tokenizer


def common_settings(run: Run, folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "per_device_train_batch_size": run["batch_size"],
        "max_steps": run["steps"],
        "learning_rate": run["lr"],
        "lr_scheduler_type": "constant",
        "optim": "sgd" if run.get("optimizer") == "sgd" else "adamw_torch",
        "beta": run["beta"],
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def logged_steps(trainer: Any) -> Steps:
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def train_on_preferences(run: Run, folder: str) -> Steps:
    config, trainer = {
        "dpo": (trl.DPOConfig, trl.DPOTrainer),
        "orpo": (ORPOConfig, ORPOTrainer),
        "kto": (trl.KTOConfig, trl.KTOTrainer),
    }[run["objective"]]
    settings = config(**common_settings(run, folder), **run.get("trl", {}), train_sampling_strategy="sequential")
    data = datasets.Dataset.from_list(read_lines(run["data"]))
    # KTO's trainer shuffles whatever its sampler.
    with mock.patch.object(datasets.Dataset, "shuffle", lambda data, **_: data):
        return logged_steps(
            trainer(load_model(run), args=settings, train_dataset=data, processing_class=load_tokenizer(run))
        )


def train_on_rollouts(run: Run, folder: str) -> Steps:
    """The completions are those that hasten sampled, and the rewards are the functions that it called."""
    sys.path.insert(0, str(Path(run["rewards"]).parent))
    rewards = __import__(Path(run["rewards"]).stem)
    rollouts = iter([ids for group in read_lines(run["rollouts"]) for ids in group])

    class FixedRollouts(trl.GRPOTrainer):  # type: ignore[misc]
        def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> tuple[list[list[int]], None, None]:
            return [next(rollouts) for _ in prompt_ids], None, None

    settings = trl.GRPOConfig(
        **common_settings(run, folder) | {"per_device_train_batch_size": run["batch_size"] * run["group_size"]},
        num_generations=run["group_size"],
        temperature=run["temperature"],
        reward_weights=[1.0, 0.5],
        shuffle_dataset=False,
    )
    data = datasets.Dataset.from_list(read_lines(run["data"]))
    functions = [rewards.vowels, rewards.sometimes]
    trainer = FixedRollouts(load_model(run), functions, settings, data, processing_class=load_tokenizer(run))
    steps = logged_steps(trainer)
    trainer.save_model(run["saved"])
    return steps


def batches(run: Run) -> Iterator[list[Any]]:
    records = read_lines(run["data"])
    for step in range(run["steps"]):
        start = step * run["batch_size"] % len(records)
        yield records[start : start + run["batch_size"]]


def distill(run: Run, _folder: str) -> Steps:
    student = load_model(run)
    teacher = hf.AutoModelForCausalLM.from_pretrained(run["teacher"], dtype=torch.float32)
    tokenizer = load_tokenizer(run)
    temperature = run["temperature"]
    optimizer = torch.optim.AdamW(student.parameters(), lr=run["lr"], weight_decay=0)
    steps = []
    for batch in batches(run):
        losses = []
        for record in batch:
            prompt = tokenizer(record["prompt"]).input_ids
            ids = torch.tensor(
                [[*tokenizer(record["prompt"] + record["completion"]).input_ids, tokenizer.eos_token_id]]
            )
            logits = student(ids).logits[0, len(prompt) - 1 : -1]
            taught = teacher(ids).logits[0, len(prompt) - 1 : -1].detach()
            soft = (logits / temperature).log_softmax(-1)
            divergence = functional.kl_div(soft, (taught / temperature).softmax(-1), reduction="none").sum(-1)
            cross_entropy = functional.cross_entropy(logits, ids[0, len(prompt) :], reduction="none")
            losses.append(run["kd_ratio"] * temperature**2 * divergence + (1 - run["kd_ratio"]) * cross_entropy)
        loss = torch.cat(losses).mean()
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "grad_norm": grad_norm.item()})
    return steps


def main() -> None:
    curves = []
    for run in json.loads(sys.argv[1]):
        train = {"grpo": train_on_rollouts, "distill": distill}.get(run["objective"], train_on_preferences)
        with tempfile.TemporaryDirectory() as folder:
            curves.append(train(run, folder))
    print(json.dumps(curves))


if __name__ == "__main__":
    main()
