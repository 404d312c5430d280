"""Other libraries' models, fully sharded, in plain loops. Each must train as an unsharded copy does."""

import copy
import sys
import warnings
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from hasten import Accelerator, PartialState
from hasten.blocks import find_blocks
from torch import nn
from torch.testing import assert_close

# transformers has a new name for gradient checkpointing, which older releases lack.
warnings.simplefilter("ignore", FutureWarning)
STATE = PartialState()
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
Loss = Callable[[Any, torch.Tensor], torch.Tensor]


def llama(**changes: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=31, initializer_range=0.3, pad_token_id=0, **SIZES, **changes)
    return transformers.LlamaForCausalLM(config)


def with_lora(model: Any, **options: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **options))


def tokens_of(step: int) -> torch.Tensor:
    return torch.randint(3, 31, (2, 6), generator=torch.Generator().manual_seed(step * 10 + STATE.process_index))


def causal_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def trains_alike(model: Any, loss_of: Loss, precision: str = "no", tolerance: float = 1e-5) -> tuple[Any, Any]:
    """Gives the sharded model and its copy. The optimizer is made after the model is prepared, as Trainer's is."""
    accelerator, plain = Accelerator(mixed_precision=precision), copy.deepcopy(model)
    accelerator.prepare(model)
    optimizer = accelerator.prepare(torch.optim.SGD([it for it in model.parameters() if it.requires_grad], 0.1))
    plain_optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    before = copy.deepcopy(plain.state_dict())
    for step in range(2):
        with accelerator.autocast():
            loss, plain_loss = loss_of(model, tokens_of(step)), loss_of(plain, tokens_of(step))
        accelerator.backward(loss)
        plain_loss.backward()
        for parameter in plain.parameters():
            if parameter.grad is not None:
                parameter.grad = accelerator.reduce(parameter.grad, "mean")
        for each, its_optimizer in (model, optimizer), (plain, plain_optimizer):
            nn.utils.clip_grad_norm_(each.parameters(), 1)
            its_optimizer.step()
            each.zero_grad()
    assert max((it - before[name]).abs().max() for name, it in plain.state_dict().items()) > 10 * tolerance
    assert_close(model.state_dict(), plain.state_dict(), atol=tolerance, rtol=0)
    return model, plain


def generates_alike(model: Any, plain: Any) -> None:
    # One process stops first, and must go on gathering weights for the other.
    options = {"input_ids": tokens_of(5), "max_new_tokens": 2 + 3 * STATE.process_index, "do_sample": False}
    with torch.inference_mode():
        assert model.eval().generate(**options).equal(plain.eval().generate(**options))


def check_a_decoder_with_each_kind_of_checkpointing() -> None:
    for reentrant in False, True:
        model = llama(tie_word_embeddings=True)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        generates_alike(*trains_alike(model, causal_loss))


def check_a_tied_tables_gradients_are_summed_in_place() -> None:
    model = Accelerator().prepare(llama(tie_word_embeddings=True))
    addresses = []
    model.lm_head.weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    output = model(input_ids=tokens_of(0))
    matmul = output.logits.grad_fn.next_functions[0][0]
    matmul.register_hook(lambda gradients, _: addresses.append(gradients[1].data_ptr()))
    output.logits.sum().backward()
    of_head, of_sum = addresses
    assert of_sum == of_head


def check_an_encoder_decoder_in_mixed_precision() -> None:
    """`generate` calls the encoder by itself, and so outside autocast."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=31, dropout_rate=0, decoder_start_token_id=0, **sizes)
    model, plain = trains_alike(transformers.T5ForConditionalGeneration(config), causal_loss, "bf16", 1e-4)
    generates_alike(Accelerator().unwrap_model(model, keep_fp32_wrapper=False), plain)


def check_experts() -> None:
    torch.manual_seed(0)
    config = transformers.MixtralConfig(vocab_size=31, num_key_value_heads=2, num_local_experts=4, **SIZES)
    trains_alike(transformers.MixtralForCausalLM(config), causal_loss)
    trains_alike(transformers.MixtralForCausalLM(config), causal_loss, "bf16", 2e-4)


def check_weights_that_a_model_uses_in_32_bits_are_not_rounded() -> None:
    """One family's router turns autocast off, and the other's state matrix is never in a matmul."""
    torch.manual_seed(0)
    sizes = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8, "moe_layer_start_index": 0}
    config = transformers.Ernie4_5_MoeConfig(vocab_size=31, num_key_value_heads=2, **SIZES, **sizes)
    trains_alike(transformers.Ernie4_5_MoeForCausalLM(config), causal_loss, "bf16", 1e-4)
    config = transformers.MambaConfig(vocab_size=31, hidden_size=16, state_size=4, num_hidden_layers=2)
    trains_alike(transformers.MambaForCausalLM(config), causal_loss, "bf16")


def check_adapters_on_a_frozen_16_bit_base() -> None:
    model = with_lora(llama().bfloat16())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert {it.dtype for it in model.parameters() if it.requires_grad} == {torch.float32}
    generates_alike(*trains_alike(model, causal_loss, "bf16", 1e-4))


def check_adapters_that_are_switched_off_for_a_reference_and_a_head_that_is_only_read() -> None:
    def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        def log_probabilities() -> torch.Tensor:
            hidden = model.get_base_model().model(tokens).last_hidden_state
            return (hidden @ model.get_output_embeddings().weight.T).log_softmax(-1)[:, :, 3].sum(1)

        policy = log_probabilities()
        with torch.no_grad(), model.disable_adapter():
            reference = log_probabilities()
        chosen, rejected = policy - reference
        return -nn.functional.logsigmoid(chosen - rejected)

    trains_alike(with_lora(llama(), init_lora_weights=False), loss_of)
    trains_alike(with_lora(llama(), init_lora_weights=False, use_dora=True), loss_of)


def check_merging_adapters_for_a_while() -> None:
    model, plain = trains_alike(with_lora(llama()), causal_loss)
    for each in model, plain:
        each.merge_adapter()
    generates_alike(model, plain)
    for each in model, plain:
        each.unmerge_adapter()
    assert_close(model.state_dict(), plain.state_dict())


class Encoder(nn.Module):
    """As the first part of a sentence encoder, which adds its output to the features that it is given."""

    def __init__(self) -> None:
        super().__init__()
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        self.model = transformers.BertModel(transformers.BertConfig(vocab_size=31, **SIZES, **no_dropout))

    def forward(self, features: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        features["embedding"] = self.model(features["tokens"]).last_hidden_state.mean(1)
        return features


def check_a_sentence_encoder_that_runs_several_times_for_one_loss() -> None:
    def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        anchors = model({"tokens": tokens})["embedding"]
        positives = model[0]({"tokens": tokens.flip(1)[:, :4]})["embedding"]
        return nn.functional.cross_entropy(anchors @ positives.T, torch.arange(2))

    torch.manual_seed(0)
    model, _ = trains_alike(nn.Sequential(Encoder()), loss_of)
    assert find_blocks(model) == list(model[0].model.encoder.layer)


def check_pytorchs_own_layers() -> None:
    """Their forward passes keep lists of their weights, or read them without calling their owners."""

    class Stack(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table, self.recurrent = nn.Embedding(31, 8), nn.ModuleList([nn.LSTM(8, 8, batch_first=True)])
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 2)

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.encoder(self.recurrent[0](self.table(tokens))[0])[:, :, 0].square().mean()

    torch.manual_seed(0)
    model, plain = trains_alike(Stack(), lambda model, tokens: model(tokens))
    with torch.no_grad():
        assert_close(model.eval()(tokens_of(3)), plain.eval()(tokens_of(3)))


for name, check in list(globals().items()):
    if name.startswith("check_") and name.startswith(tuple(sys.argv[1:]) or ""):
        check()
        STATE.print("passed", name)
