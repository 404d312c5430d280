"""accelerate's own tests and examples, and one of diffusers', unchanged on hasten's engine.

`EXAMPLES` names a folder that has each repository's `examples` as `accelerate` and `diffusers`, and `accelerate-tests`.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.long

BY_FEATURE = [
    "automatic_gradient_accumulation",
    "cross_validation",
    "early_stopping",
    "gradient_accumulation",
    "local_sgd",
    "memory",
    "gradient_accumulation_for_autoregressive_models",
    "multi_process_metrics",
    "schedule_free",
]
CHECKPOINTS = ["--checkpointing_steps=epoch", "--output_dir=out"]
CAUSAL = ["--dataset_name=tiny", "--model_name_or_path=tiny", "--block_size=8", "--output_dir=out", "--seed=0"]
ARGUMENTS = {
    "nlp_example": [],
    "complete_nlp_example": [*CHECKPOINTS, "--with_tracking"],
    "cv_example": ["--data_dir=images"],
    "complete_cv_example": ["--data_dir=images", *CHECKPOINTS, "--with_tracking"],
    **{f"by_feature/{name}": [] for name in BY_FEATURE},
    "by_feature/checkpointing": CHECKPOINTS,
    "by_feature/ddp_comm_hook": ["--ddp_comm_hook=fp16"],
    "by_feature/profiler": ["--output_trace_dir=traces"],
    "by_feature/tracking": ["--with_tracking"],
}
Launch = Callable[..., str]


def test_accelerates_own_suite(tmp_path: Path) -> None:
    runner, tests = (
        Path(__file__).parent / "workers/accelerate_suite.py",
        Path(os.environ["EXAMPLES"], "accelerate-tests"),
    )
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, runner, tests, "results"], cwd=tmp_path, env=os.environ | variables, check=True)
    errors = json.loads((tmp_path / "results").read_text())
    failed = [name for name, error in errors.items() if error not in (None, "skipped")]
    passed = list(errors.values()).count(None)
    print(*failed, f"{passed} passed, and these {len(failed)} failed", sep="\n")
    assert passed >= 300


def write_images(folder: Path, names: list[str]) -> None:
    from PIL import Image

    folder.mkdir()
    draws = torch.Generator().manual_seed(0)
    for name in names:
        pixels = torch.randint(256, (16, 16, 3), dtype=torch.uint8, generator=draws)
        Image.fromarray(pixels.numpy()).save(folder / name)


def run_example(launch: Launch, engine: str, name: str, *arguments: str, flags: tuple[str, ...] = ()) -> Any:
    example = Path(os.environ["EXAMPLES"], "accelerate", f"{name}.py")
    launch(2, "none", "examples.py", "result", example, *arguments, flags=(f"--engine={engine}", *flags))
    result = torch.load("result")
    assert result["engine"] == f"{engine}.accelerator"
    return result["weights"]


@pytest.fixture
def scratch(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    write_images(Path("images"), [f"{label}_{number}.jpg" for label in ("cat", "dog") for number in range(20)])


@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_example_reaches_accelerates_weights(launch: Launch, name: str) -> None:
    expected = run_example(launch, "accelerate", name, *ARGUMENTS[name])
    shutil.rmtree("out", ignore_errors=True)
    assert_close(run_example(launch, "hasten", name, *ARGUMENTS[name]), expected, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("scratch")
def test_the_example_resumes_from_accelerates_state(launch: Launch) -> None:
    run_example(launch, "accelerate", "by_feature/checkpointing", *CHECKPOINTS)
    found, expected = (
        run_example(launch, engine, "by_feature/checkpointing", "--resume_from_checkpoint=out/epoch_0")
        for engine in ("hasten", "accelerate")
    )
    assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.usefixtures("scratch")
def test_the_deepspeed_example_runs_with_its_configs(launch: Launch) -> None:
    """Under accelerate it needs DeepSpeed."""
    name = "by_feature/deepspeed_with_config_support"
    untrained = run_example(launch, "hasten", name, *CAUSAL, "--learning_rate=0")
    templates = Path(os.environ["EXAMPLES"], "accelerate/deepspeed_config_templates")
    for stage in (2, 3):
        flags = ("--use_deepspeed", f"--deepspeed_config_file={templates}/zero_stage{stage}_config.json")
        trained = run_example(launch, "hasten", name, *CAUSAL, flags=flags)
        assert 0 < (trained["lm_head.weight"] - untrained["lm_head.weight"]).abs().max() < 0.01


def write_pipeline(folder: Path) -> None:
    """A Stable Diffusion of a few thousand weights."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    blocks = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    vocabulary = {word: number for number, word in enumerate(words)}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text_config = transformers.CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **sizes)
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        text_encoder=transformers.CLIPTextModel(text_config),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            cross_attention_dim=16,
            attention_head_dim=2,
            **blocks,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


@pytest.fixture(scope="module")
def lora(launch: Launch, tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Any]:
    """The example saves, and draws its pictures, on the main process alone."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    inputs = tmp_path_factory.mktemp("inputs")
    write_pipeline(inputs / "model")
    names = [f"{number}.png" for number in range(12)]
    write_images(inputs / "images", names)
    captions = [json.dumps({"file_name": name, "text": "a cat " * (1 + at % 3)}) for at, name in enumerate(names)]
    (inputs / "images/metadata.jsonl").write_text("\n".join(captions))
    example = Path(os.environ["EXAMPLES"], "diffusers/text_to_image/train_text_to_image_lora.py")

    def train(engine: str, processes: int, sharding: str, folder: Path, *more: str) -> dict[int, float]:
        options = f"""--pretrained_model_name_or_path={inputs}/model --train_data_dir={inputs}/images --seed=0
        --output_dir={folder} --resolution=16 --train_batch_size={4 // processes} --max_train_steps=6 --rank=2
        --learning_rate=0.01 --checkpointing_steps=3 --validation_prompt=cat --num_validation_images=1""".split()
        launch(processes, sharding, example, *options, *more, flags=(f"--engine={engine}",))
        events = EventAccumulator(str(folder / "logs/text2image-fine-tune")).Reload()
        assert {"validation", "test"} <= set(events.Tags()["images"])
        assert (folder / "pytorch_lora_weights.safetensors").exists()
        return {event.step: event.value for event in events.Scalars("train_loss")}

    @functools.cache
    def run(engine: str, processes: int, sharding: str) -> tuple[dict[int, float], dict[int, float]]:
        first, second = tmp_path_factory.mktemp(engine), tmp_path_factory.mktemp(engine)
        whole = train(engine, processes, sharding, first)
        shutil.copytree(first / "checkpoint-3", second / "checkpoint-3")
        return whole, train(engine, processes, sharding, second, "--resume_from_checkpoint=latest")

    return run


@pytest.mark.parametrize(
    ("processes", "sharding"), [(1, "none"), (1, "full"), (2, "none"), (2, "optimizer"), (2, "gradients"), (2, "full")]
)
def test_diffusers_lora_example(lora: Callable[..., Any], processes: int, sharding: str) -> None:
    whole, resumed = lora("hasten", processes, sharding)
    expected, _ = lora("accelerate", processes, "none")
    assert list(whole) == [1, 2, 3, 4, 5, 6]
    print(f"largest gap: {max(abs(whole[step] - expected[step]) for step in whole):.1e}")
    assert whole == pytest.approx(expected, abs=1e-4, rel=0)
    # On two ranks, the example saves only rank 0's random state, and accelerate forgets how far the shuffling was.
    unbroken = {step: expected[step] for step in (4, 5, 6)}
    assert resumed == pytest.approx(unbroken if processes == 1 else lora("hasten", 2, "none")[1], abs=1e-4, rel=0)
    assert resumed == pytest.approx(unbroken, abs=0.3, rel=0)
