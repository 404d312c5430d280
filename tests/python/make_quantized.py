"""Writes the tiny quantised checkpoints in tests/quantized, each with the logits that its own library gives.

Run it with the packages in .ci/requirements.txt, bitsandbytes and compressed-tensors:
python tests/python/make_quantized.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from make_fixtures import DECODER, FIXTURES, VOCABULARY, randomise, write_json, write_tokenizer
from reference import forward
from safetensors.torch import load_file, save_file

ROOT = FIXTURES.parent / "quantized"
EXAMPLES = json.loads((FIXTURES / "examples.json").read_text())[:2]
ONE_LAYER = DECODER | {"num_hidden_layers": 1, "tie_word_embeddings": True}
FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


def random_model(model_type: str, **options: Any) -> Any:
    config = hf.AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **options)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    randomise(model)
    return model


def llama(hidden_size: int, intermediate_size: int, **options: Any) -> Any:
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    return random_model("llama", **(ONE_LAYER | sizes | options))


def edit_config(folder: Path, changes: dict[str, Any]) -> None:
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes, indent=2)


@torch.no_grad()
def finish(folder: Path, model: Any, **tensors: torch.Tensor) -> None:
    _, logits = forward(model, EXAMPLES)
    save_file(tensors | {"logits": logits}, folder / "expected.safetensors")
    write_tokenizer(folder, "causal", is_chat=True)
    (folder / "generation_config.json").unlink(missing_ok=True)


def write_bitsandbytes(name: str, model: Any, wide_blocks: str | None = None, **options: Any) -> None:
    """`wide_blocks` names a layer that gets blocks of 128, which rounding it again in blocks of 64 would change."""
    folder = ROOT / name
    config = hf.BitsAndBytesConfig(load_in_4bit=True, **({"bnb_4bit_quant_type": "nf4"} | options))
    with tempfile.TemporaryDirectory() as plain:
        model.save_pretrained(plain)
        quantized = hf.AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
    if wide_blocks:
        weight = model.get_submodule(wide_blocks).weight.detach()
        rounded = bnb.nn.Params4bit(weight, blocksize=128, quant_type="nf4", compress_statistics=True)
        quantized.get_submodule(wide_blocks).weight = rounded.to("cpu")
    quantized.save_pretrained(folder)

    # bitsandbytes' own matmul may round to 16 bits, so the plain model gets the weights that it dequantises.
    for path, layer in hf.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu").named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            model.get_submodule(path).weight.data = weight.T if model.config.model_type == "gpt2" else weight
    finish(folder, model)


def to_fp8(weight: torch.Tensor, block: list[int]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The rounded weight, each block's scale, and the two multiplied."""
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = largest / FP8_MAX
    spread = torch.kron(scales, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    rounded = (weight / spread).to(FP8)
    return rounded, scales, rounded.float() * spread


def write_fp8(name: str, config: dict[str, Any]) -> None:
    """transformers makes these formats only on a GPU, so their tensors are laid out here as its layers declare them."""
    folder = ROOT / name
    model = llama(16, 24)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        rows, columns = tensors[key].shape
        is_fbgemm = config["quant_method"] == "fbgemm_fp8"
        block = [1, columns] if is_fbgemm else config["weight_block_size"] or [rows, columns]
        tensors[key], scales, model.get_parameter(key).data = to_fp8(tensors[key], block)
        if is_fbgemm:
            tensors[f"{key}_scale"] = scales
        elif config["weight_block_size"]:
            tensors[f"{key}_scale_inv"] = scales
        else:
            tensors[f"{key}_scale_inv"] = scales.squeeze()
            tensors[key.replace("weight", "activation_scale")] = torch.tensor(0.5)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_config(folder, {"quantization_config": config})
    # Without a GPU, transformers dequantises `fp8` in whole blocks, and neither short blocks nor `fbgemm_fp8`.
    if name in ["fp8-blocks", "fp8-tensor"]:
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    finish(folder, model)


def write_compressed_tensors() -> None:
    """A layer of each strategy."""
    folder = ROOT / "compressed-tensors"
    model = llama(16, 24)
    strategies: dict[str, dict[str, Any]] = {
        "re:.*(q|k)_proj": {"strategy": "tensor"},
        "re:.*(v|o)_proj": {"strategy": "channel"},
        "re:.*(gate|up)_proj": {"strategy": "block", "block_structure": [16, 8]},
        "re:.*down_proj": {"strategy": "group", "group_size": 8},
    }
    activations = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    groups = {
        f"group_{index}": {
            "targets": [target],
            "weights": {"num_bits": 8, "type": "float"} | strategy,
            "input_activations": activations,
        }
        for index, (target, strategy) in enumerate(strategies.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for key, parameter in model.named_parameters():
        if key.endswith("_scale"):
            parameter.data.uniform_(0.003, 0.01)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)

    # A plain model, because the library's layers would also round their inputs.
    plain = llama(16, 24)
    plain.load_state_dict({key: model.state_dict()[key] for key in plain.state_dict()})
    finish(folder, plain)


def write_mxfp4() -> None:
    """Random bytes are valid codes, and use every one."""
    folder = ROOT / "mxfp4"
    sizes = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 4, "num_local_experts": 3}
    random_model("gpt_oss", **(ONE_LAYER | sizes), num_experts_per_tok=2).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    names = [key for key in tensors if key.endswith("_proj")]
    for name in names:
        experts, in_features, out_features = tensors.pop(name).shape
        blocks = [experts, out_features, in_features // 32]
        tensors[f"{name}_blocks"] = torch.randint(256, [*blocks, 16], dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, blocks, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_config(folder, {"quantization_config": {"quant_method": "mxfp4"}})
    options = {"quantization_config": hf.Mxfp4Config(dequantize=True), "dtype": torch.float32}
    model = hf.AutoModelForCausalLM.from_pretrained(folder, **options).float().eval()
    finish(folder, model, **{name: model.get_parameter(name).detach().bfloat16() for name in names})


def main() -> None:
    shutil.rmtree(ROOT, ignore_errors=True)
    torch.manual_seed(0)
    # Its inputs are wide enough for two tensor-parallel ranks.
    wide = llama(64, 128, head_dim=32)
    skipped = ["lm_head", "model.layers.0.self_attn.k_proj"]
    up_proj = "model.layers.0.mlp.up_proj"
    write_bitsandbytes("nf4-double", wide, up_proj, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped)
    # A row of 16 lies within a block, and rows of 24 do not.
    write_bitsandbytes("nf4-narrow", llama(16, 24, mlp_bias=True), bnb_4bit_quant_storage="bfloat16")
    write_bitsandbytes(
        "nf4-gpt2", random_model("gpt2", n_embd=16, n_layer=1, n_head=4, n_positions=256, eos_token_id=1)
    )
    write_bitsandbytes("fp4", llama(16, 24), bnb_4bit_quant_type="fp4")
    write_fp8("fp8-blocks", {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 8]})
    write_fp8("fp8-short-blocks", {"quant_method": "fp8", "weight_block_size": [16, 16]})
    write_fp8("fp8-tensor", {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None})
    write_fp8("fbgemm-fp8", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0})
    write_compressed_tensors()
    write_mxfp4()


if __name__ == "__main__":
    main()
