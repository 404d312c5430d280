"""Writes tests/qat: tiny models, and what torchao makes of them. It also has LoRA+, frozen layers and DFT.

Run it with the packages in .ci/requirements.txt, and torchao 0.18: python tests/python/make_qat.py
"""

import copy
import json
import shutil

import peft
import torch
import transformers as hf
from make_fixtures import DECODER, FIXTURES, VOCABULARY, randomise, write_json, write_tokenizer
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.qat import MXFakeQuantizeConfig
from torchao.quantization import Int4WeightOnlyConfig, quantize_
from torchao.quantization.qat import (
    FakeQuantizerBase,
    Int8DynActInt4WeightQATQuantizer,
    IntxFakeQuantizeConfig,
    QATConfig,
)
from torchao.quantization.qat.fake_quantize_config import Int4WeightFakeQuantizeConfig

FOLDER = FIXTURES.parent / "qat"
TEXTS = ["the cat sat on the mat", "a dog ran off"]
TORCHTUNE = Int8DynActInt4WeightQATQuantizer(groupsize=16)
# Each scheme's configs for inputs and for weights. The last two are made as Axolotl makes them.
SCHEMES = {
    "int8-int4": (TORCHTUNE.get_activation_fake_quantize_config(), TORCHTUNE.get_weight_fake_quantize_config()),
    "int8-int4-asym": (
        IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
        Int4WeightFakeQuantizeConfig(16, torch.bfloat16),
    ),
    "mxfp4": (MXFakeQuantizeConfig(torch.float4_e2m1fn_x2),) * 2,
}


def write_model(name, **changes):
    sizes = DECODER | {"hidden_size": 32, "intermediate_size": 32} | changes
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **sizes))
    randomise(model)
    model.bfloat16().save_pretrained(FOLDER / name)
    write_tokenizer(FOLDER / name, "causal", is_chat=False)
    return hf.AutoModelForCausalLM.from_pretrained(FOLDER / name, dtype=torch.float32)


def write_adapter(base):
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    randomise(model)
    model.peft_config["default"].base_model_name_or_path = "qat/llama"
    model.save_pretrained(FOLDER / "adapter", save_embedding_layers=False)
    (FOLDER / "adapter/README.md").unlink()
    return model


def write_rounded():
    """Each scheme's values and gradients, for rows that are tiny, huge, of one sign and zero."""
    matrix = torch.randn(8, 64) * torch.tensor([1, 0.02, 0.02, 1e-6, 300, 1, 1, 0])[:, None]
    matrix[5] = matrix[5].abs()
    tensors = {"matrix": matrix, "gradient": torch.randn(8, 64)}
    for scheme, configs in SCHEMES.items():
        for side, config in zip(["input", "weight"], configs, strict=True):
            for dtype, name in [(torch.float32, "fp32"), (torch.bfloat16, "bf16")]:
                leaf = matrix.to(dtype, copy=True).requires_grad_()
                gradient = tensors["gradient"].to(dtype, copy=True)
                if scheme == "mxfp4":
                    rounded = MXTensor.to_mx(leaf.detach(), config.dtype, 32, config.scaling_mode).dequantize(dtype)
                else:
                    rounded = FakeQuantizerBase.from_config(config)(leaf)
                    (gradient,) = torch.autograd.grad(rounded, leaf, gradient)
                tensors[f"{scheme}.{side}.{name}"] = torch.stack([rounded.detach(), gradient])
    save_file(tensors, FOLDER / "rounded.safetensors")


def prepared(model, scheme, is_rounded=lambda name: True):
    model = copy.deepcopy(model)
    inputs, weights = SCHEMES[scheme]
    config = QATConfig(activation_config=inputs, weight_config=weights)
    quantize_(model, config, lambda module, name: isinstance(module, torch.nn.Linear) and is_rounded(name))
    return model


def dft_loss(output, row, count):
    """Each token's cross-entropy times its probability, which gets no gradient."""
    losses = torch.nn.functional.cross_entropy(output.logits[0, :-1], row[0, 1:], reduction="none")
    return (losses * torch.exp(-losses.detach())).sum() / count


def curve(model, optimizer=None, rounds_after=0, is_dft=False):
    """Two steps of SGD on all the texts: their losses, and then their gradient norms."""
    tokenizer = hf.AutoTokenizer.from_pretrained(FOLDER / "llama")
    rows = [torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]]) for text in TEXTS]
    count = sum(row.numel() - 1 for row in rows)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    losses, norms = [], []
    for step in range(2):
        for module in model.modules():
            if isinstance(module, FakeQuantizerBase):
                module.enabled = step >= rounds_after
        outputs = [model(row, labels=row, num_items_in_batch=count) for row in rows]
        pairs = zip(outputs, rows, strict=True)
        loss = sum(dft_loss(output, row, count) if is_dft else output.loss for output, row in pairs)
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item())
        optimizer.step()
    return losses + norms


def curves(llama, tied, adapter):
    """By hasten's options."""
    int4 = copy.deepcopy(llama)
    quantize_(int4, QATConfig(Int4WeightOnlyConfig(group_size=32)))
    # torchtune's QATLoRALinear rounds the frozen layer's input and weight, and gives the adapter the input as it is.
    qat_lora = prepared(adapter, "int8-int4", lambda name: name.endswith("base_layer"))
    qat_lora.requires_grad_(False).set_requires_grad("default")
    loraplus = copy.deepcopy(adapter)
    frozen = copy.deepcopy(llama).requires_grad_(False)
    frozen.model.layers[-1].requires_grad_()
    frozen.lm_head.requires_grad_()
    tied_in_torchtune = prepared(tied, "int8-int4", lambda name: name != "lm_head")
    groups = "--qat-group-size 16"
    return {
        f"qat/llama --qat int8-int4 {groups}": curve(TORCHTUNE.prepare(copy.deepcopy(llama))),
        f"qat/tied --qat int8-int4 {groups}": curve(tied_in_torchtune),
        f"qat/adapter --qat int8-int4 {groups}": curve(qat_lora),
        f"qat/tied --qat int8-int4-asym {groups} --qat-head": curve(prepared(tied, "int8-int4-asym")),
        "qat/llama --qat int4 --qat-after 1": curve(int4, rounds_after=1),
        "qat/llama --qat mxfp4 --qat-head=false": curve(prepared(llama, "mxfp4", lambda name: name != "lm_head")),
        "qat/adapter --loraplus-lr-ratio 4": curve(
            loraplus, create_loraplus_optimizer(loraplus, torch.optim.SGD, lr=0.05, loraplus_lr_ratio=4)
        ),
        "qat/llama --train-layers 1 --train-only lm_head": curve(frozen),
        "qat/llama --objective dft": curve(copy.deepcopy(llama), is_dft=True),
    }


def main():
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    llama = write_model("llama")
    tied = write_model("tied", num_hidden_layers=1, tie_word_embeddings=True)
    adapter = write_adapter(llama)
    write_rounded()
    (FOLDER / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    write_json(FOLDER / "curves.json", curves(llama, tied, adapter), indent=1)


if __name__ == "__main__":
    main()
