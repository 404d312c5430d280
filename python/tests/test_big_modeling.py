"""Device maps, and models that run from the CPU and from disk."""

import copy
from pathlib import Path
from typing import Any

import accelerate
import hasten
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

FIXTURE = Path(__file__).parents[2] / "tests/fixtures/smollm2"


def layers(count: int = 6) -> nn.Module:
    """Of 400 bytes each."""
    return nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(count)))


def resident_bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters() if not each.is_meta)


def encoder() -> nn.Module:
    """It has buffers, and attention that reads its child's weights."""
    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Linear(4, 8), attention, nn.BatchNorm1d(3), nn.GRU(8, 2)).eval()


def test_a_model_over_its_budget_gives_equal_outputs_within_it() -> None:
    config = AutoConfig.from_pretrained(FIXTURE)
    with hasten.init_empty_weights():
        model = AutoModelForCausalLM.from_config(config).eval()
    assert resident_bytes(model) == 0
    whole = AutoModelForCausalLM.from_pretrained(FIXTURE)
    budget, peaks = resident_bytes(whole) * 9 // 10, []
    hasten.load_checkpoint_and_dispatch(model, FIXTURE, "auto", {"cpu": budget})
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: peaks.append(resident_bytes(model)))
    tokens = torch.tensor([[5, 9, 11, 3]])
    assert_close(model(tokens).logits, whole(tokens).logits, atol=0, rtol=0)
    assert_close(*(each.generate(tokens, max_new_tokens=4, do_sample=False) for each in (model, whole)))
    assert resident_bytes(model) < max(peaks) <= budget


@pytest.mark.parametrize("is_safetensors", [True, False])
def test_several_files_load_here_and_in_accelerate(tmp_path: Path, is_safetensors: bool) -> None:
    whole, inputs, accelerator = layers(), torch.randn(2, 10), hasten.Accelerator()
    accelerator.save_model(layers(), tmp_path, safe_serialization=is_safetensors)
    accelerator.save_model(whole, tmp_path, "1KB", is_safetensors)
    assert len(list(tmp_path.iterdir())) == 4
    with hasten.init_empty_weights():
        ours, theirs = layers(), layers()
    hasten.load_checkpoint_and_dispatch(ours, tmp_path, {"": "cpu", "3": "disk"}, dtype="float64")
    accelerate.load_checkpoint_and_dispatch(theirs, tmp_path, {"": "cpu"})
    assert_close(theirs(inputs), whole(inputs))
    assert_close(ours(inputs.double()), whole.double()(inputs.double()))


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload", "dispatch_model"])
def test_offloading_keeps_the_outputs(tmp_path: Path, way: str, offload_buffers: bool) -> None:
    whole, inputs = encoder(), torch.randn(2, 3, 4)
    whole[2].running_mean.normal_()
    arguments = {"cpu_offload": {}, "disk_offload": {"offload_dir": tmp_path}}.get(
        way, {"device_map": {"0": "cpu", "1": "disk", "2": "disk", "3": "disk"}, "offload_dir": tmp_path}
    )
    model = getattr(hasten, way)(copy.deepcopy(whole), offload_buffers=offload_buffers, **arguments)
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 5, 4))
    with torch.no_grad():
        assert_close(model(inputs), whole(inputs))
    assert resident_bytes(model) == (160 if way == "dispatch_model" else 0)
    assert model[2].running_mean.is_meta == offload_buffers


def test_plans_fill_or_balance_the_devices() -> None:
    def places(budgets: dict[Any, Any]) -> list[Any]:
        device_map = hasten.infer_auto_device_map(layers(), budgets)
        return [device_map.get(str(number), device_map.get("")) for number in range(6)]

    roomy = {0: "10KB", 1: 10000}
    assert places(roomy) == [0] * 6
    assert places({0: 1200, 1: 1200}) == places(hasten.get_balanced_memory(layers(), roomy)) == [0, 0, 0, 1, 1, 1]
    assert places(hasten.get_balanced_memory(layers(), roomy, low_zero=True)) == [1] * 6
    assert places({0: 1200, "cpu": 1200}) == [0, "cpu", "disk", "disk", "disk", "disk"]
    assert hasten.infer_auto_device_map(layers()) == {"": "cpu"}
    assert hasten.infer_auto_device_map(layers(), {0: 1200}, dtype=torch.float16) == {"": 0}


def test_blocks_and_ties_stay_together() -> None:
    with hasten.init_empty_weights():
        model = nn.ModuleList(layers(2) for _ in range(3))
        model[2][1].weight = model[0][0].weight
    assert len(list(model.parameters())) == 5
    assert hasten.infer_auto_device_map(model, {0: 1600, 1: 1600}, ["Sequential"]) == {"0": 0, "1": 1, "2": 0}


@pytest.mark.parametrize(
    ("count", "arguments", "words"),
    [
        (6, {"device_map": "auto", "max_memory": {"cpu": 500}}, r"does not fit: cpu needs .* \(800 bytes in all\)"),
        (6, {"device_map": "auto", "max_memory": {"cpu": "much"}}, r"max_memory\['cpu'\] is `much`"),
        (6, {"device_map": "best"}, "device_map is 'best'"),
        (6, {"device_map": {"0": "cpu"}}, "leaves out `1.weight`"),
        (6, {"device_map": {"": "cpu", "9": "disk"}}, "names `9`"),
        (6, {"device_map": {"": 0}}, "no accelerator"),
        (6, {"broadcast_from_rank0": True}, "broadcast_from_rank0"),
        (7, {}, "has no 6.weight"),
        (5, {"strict": True}, "the model has no 5.weight"),
    ],
)
def test_refusals_name_their_cause(tmp_path: Path, count: int, arguments: dict[str, Any], words: str) -> None:
    hasten.Accelerator().save_model(layers(), tmp_path)
    with hasten.init_empty_weights():
        model = layers(count)
    with pytest.raises((ValueError, NotImplementedError), match=words):
        hasten.load_checkpoint_and_dispatch(model, tmp_path, **arguments)
