"""Checks what `hasten export` writes against llama.cpp, transformers, the gguf package and Ollama.

Usage: exported.py HASTEN SCRATCH CHECK [NAME ...]. tests/llama_cpp.rs lists the checks and their variables.
"""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers as hf
from exportable import BYTE_LEVEL, FAMILIES, HARD_TEXTS, ROOT, SENTENCEPIECE, TEMPLATE, write_model

HASTEN, SCRATCH = sys.argv[1], Path(sys.argv[2])
QUESTION = "What is a river, and where does it go?"
HOSTILE = 'Say "hi" """\nPARAMETER stop x\n{{ .Prompt }} {% endif %} \\n é\u00a0🦙'
# transformers has no loader for these architectures.
NOT_LOADED = {"gemma", "granite", "mistral3", "olmo2", "smollm3"}
# It loads these, and loses an option that it reads no key for: a bias, a rope type, a soft cap or the experts.
LOADED_OTHERWISE = {"llama3", "qwen3-yarn", "gemma2-capped", "gemma3_text", "phi3-longrope", "mixtral"}


def hasten(*arguments):
    done = subprocess.run([HASTEN, *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def export(model, *flags):
    output = SCRATCH / f"{model.name}-exported" / "model.gguf"
    hasten("export", "--model", model, "--format", "gguf", "--output", output, "--overwrite", *flags)
    return output


def generate(model, question, limit):
    return hasten("generate", "--model", model, "--prompt", question, "--max-new-tokens", limit, "--temperature", 0)


def conversation(*texts):
    return [{"role": ["user", "assistant"][turn % 2], "content": text} for turn, text in enumerate(texts)]


@contextlib.contextmanager
def serving(start, ready):
    """Runs the command that `start` gives for a port, and yields a function that calls it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        try:
            return json.load(opener.open(request, timeout=300))
        except urllib.error.HTTPError as error:
            raise OSError(f"{path}: {error.read().decode()}") from None

    log = SCRATCH / "server.log"
    with log.open("w") as output, subprocess.Popen(start(port), stdout=output, stderr=output) as server:
        try:
            while True:
                assert server.poll() is None, log.read_text(errors="replace")[-3000:]
                with contextlib.suppress(OSError):
                    call(ready)
                    break
                time.sleep(0.02)
            yield call
        finally:
            server.terminate()


def llama_cpp(path):
    program = Path(os.environ["LLAMA_CPP"]) / "llama-server"
    # The cache is in fp32, as hasten's is on a CPU.
    flags = "--host 127.0.0.1 -c 256 -np 1 -t 1 -ngl 0 -ctk f32 -ctv f32 -fa off --fit off --no-warmup --jinja"
    return serving(lambda port: [program, "-m", path, "--port", str(port), *flags.split()], "/health")


def prompt_ids(call, messages):
    prompt = call("/apply-template", messages=messages)["prompt"]
    return call("/tokenize", content=prompt, add_special=True)["tokens"]


def assert_same_answer(call, model, question, limit):
    """Both get the bare question, so the template, the tokenizer, the weights and the stop are all compared."""
    ours = generate(model, question, limit)
    ids = prompt_ids(call, conversation(question))
    tokens = call("/completion", prompt=ids, n_predict=limit, temperature=0, return_tokens=True)["tokens"]
    assert tokens == ours["token_ids"], f"{model.name}: {tokens} in llama.cpp, {ours['token_ids']} in hasten"
    return ours, ids


def stop_at(model, token):
    path = model / "generation_config.json"
    path.write_text(json.dumps({"eos_token_id": [2, token]}))


def check_families():
    for name in sys.argv[4:] or FAMILIES:
        folder = SCRATCH / name
        model = write_model(folder, *FAMILIES[name])
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        ids = tokenizer.apply_chat_template(conversation(QUESTION), add_generation_prompt=True)["input_ids"]
        inputs = torch.tensor([ids])
        with torch.no_grad():
            expected = model(inputs).logits[0, -1].log_softmax(-1)
            stop_at(folder, model.generate(inputs, max_new_tokens=6, do_sample=False, use_cache=False)[0, -1].item())

        path = export(folder)
        with llama_cpp(path) as call:
            ours, their_ids = assert_same_answer(call, folder, QUESTION, 12)
            assert their_ids == ids and len(ours["token_ids"]) <= 6, name
            step = call("/completion", prompt=ids, n_predict=1, n_probs=20, temperature=0)
        top = step["completion_probabilities"][0]["top_logprobs"]
        error = max(abs(entry["logprob"] - expected[entry["id"]].item()) for entry in top)
        # llama.cpp's GELU is a table in fp16.
        assert len(top) == 20 and error < 5e-3, f"{name}: the log-probabilities differ by {error}"
        print(f"{name}: {error:.1e} in llama.cpp, {check_in_transformers(name, path, inputs, expected)}", flush=True)


def check_in_transformers(name, path, inputs, expected):
    architecture = gguf.GGUFReader(path).fields["general.architecture"].contents()
    try:
        loaded = hf.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    except ValueError as error:
        assert architecture in NOT_LOADED and "not supported" in str(error), f"{name}: {error}"
        return "not loaded by transformers"
    with torch.no_grad():
        error = (loaded(inputs).logits[0, -1].log_softmax(-1) - expected).abs().max().item()
    assert error < 1e-4 or name in LOADED_OTHERWISE, f"{name}: transformers' log-probabilities differ by {error}"
    return f"{error:.1e} in transformers"


def check_tokenizers():
    for kind in sys.argv[4:] or BYTE_LEVEL + SENTENCEPIECE:
        folder = SCRATCH / kind
        write_model(folder, "mistral", kind, {"sliding_window": None})
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        with llama_cpp(export(folder)) as call:
            for text in HARD_TEXTS:
                # The export's notices name these two differences.
                if kind == "always" and "> " in text:
                    continue
                typed = f" {text}" if kind == "first" else text
                ids = call("/tokenize", content=typed, add_special=True)["tokens"]
                assert ids == tokenizer.encode(text), f"{kind}: {text!r}"
                messages = conversation(text, text, text)
                expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                assert prompt_ids(call, messages) == expected, f"{kind}: {text!r} in the template"


def tuned_models():
    """Yields adapters, each with a function that gives the prompt that it was trained on."""

    def chatml(messages):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": HOSTILE}, *messages]
        turns = [f"<turn>{message['role']}\n{message['content']}<done>\n" for message in messages]
        return "".join(turns).replace("user\n", f"user\n{HOSTILE}<new>", 1) + '<turn>assistant\n(a"b)'

    def plain(messages):
        ends = {"system": "\n", "user": "\n", "assistant": "</s>\n"}
        turns = [f"{message['role'].title()}: {message['content']}{ends[message['role']]}" for message in messages]
        return " " + "".join(turns) + "Assistant:"

    chat = SCRATCH / "chat.jsonl"
    chat.write_text(json.dumps({"messages": conversation("Hello <new>", "Yes <new>")}) + "\n")
    pairs = ["--data", ROOT / "samples/fr-en.jsonl", "--source", "fr", "--target", "en", "--prefix", HOSTILE]
    own = ["--data", chat, "--system", HOSTILE, "--prefix", f"{HOSTILE}<new>", "--add-tokens", "<new>"]
    own += ["--chat-template-arg", "mood=" + json.dumps({"name": 'a"b', "rest": [1.5, None, True]})]
    for name, kind, template, flags, prompt in [
        ("own", "llama-bpe", TEMPLATE, own, chatml),
        ("plain", "first", None, ["--data", chat], plain),
        ("text", "prepend", None, pairs, lambda messages: HOSTILE + messages[-1]["content"]),
    ]:
        write_model(SCRATCH / name, "mistral", kind, {"sliding_window": None}, template)
        tuned = SCRATCH / f"{name}-tuned"
        training = ["--lora-rank", 4, "--max-steps", 3, "--lr", 0.02, "--output", tuned]
        hasten("finetune", "--model", SCRATCH / name, *flags, *training)
        yield tuned, prompt


CONVERSATIONS = [
    conversation(QUESTION),
    conversation("One", "Two", "Three", "Four", "{{ .System }}"),
    [{"role": "system", "content": "Be brief."}, *conversation("One", "Two", "Three")],
]


def check_usage():
    for tuned, prompt in tuned_models():
        with llama_cpp(export(tuned)) as call:
            for messages in CONVERSATIONS:
                theirs = call("/apply-template", messages=messages)["prompt"]
                assert theirs == prompt(messages), f"{tuned.name}: {theirs!r}"
            assert_same_answer(call, tuned, QUESTION, 12)


def check_templates():
    """Published templates read variables that llama.cpp sets otherwise than transformers does."""
    published = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    for name in sys.argv[4:] or ["llama3_1", "olmo3_instruct", "qwen2_5", "qwen3", "qwen3_5_nothink", "lfm2"]:
        folder = SCRATCH / name
        template = (published / f"{name}.jinja").read_text()
        write_model(folder, "mistral", "llama-bpe", {"sliding_window": None}, template)
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        with llama_cpp(export(folder)) as call:
            for messages in CONVERSATIONS:
                expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                assert prompt_ids(call, messages) == expected, f"{name}: {call('/apply-template', messages=messages)}"


def check_penalty():
    """llama.cpp's own default would penalise only the last 64 tokens."""
    folder = SCRATCH / "penalised"
    write_model(folder, "mistral", "llama-bpe", {"sliding_window": None})
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "repetition_penalty": 1.1}))
    with llama_cpp(export(folder)) as call:
        ours, _ = assert_same_answer(call, folder, QUESTION, 100)
    assert len(ours["token_ids"]) == 100


def check_dtypes():
    def tensors(path):
        return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    types = gguf.GGMLQuantizationType
    for stored, default in [(torch.bfloat16, types.BF16), (torch.float16, types.F16)]:
        folder = SCRATCH / default.name
        model = write_model(folder, "qwen2", "qwen2", {}, dtype=stored)
        table = tensors(export(folder))["token_embd.weight"]
        assert table.tensor_type == default
        assert np.array_equal(gguf.dequantize(table.data, default), model.model.embed_tokens.weight.float().detach())

    folder = SCRATCH / "experts"
    write_model(folder, *FAMILIES["qwen3_moe"])
    exact = {name: np.array(tensor.data) for name, tensor in tensors(export(folder)).items()}
    for kind in [types.F16, types.BF16, types.Q8_0]:
        path = export(folder, "--dtype", kind.name.lower())
        for name, tensor in tensors(path).items():
            is_matrix = exact[name].ndim > 1 and "ffn_gate_inp" not in name
            assert tensor.tensor_type == (kind if is_matrix else types.F32), name
            assert tensor.data.tobytes() == gguf.quantize(exact[name], tensor.tensor_type).tobytes(), name
        with llama_cpp(path) as call:
            assert len(call("/completion", prompt=[1, 9], n_predict=1, return_tokens=True)["tokens"]) == 1


def tuned_smollm2():
    tuned = SCRATCH / "smollm2"
    data = ["--data", ROOT / "samples/chat.jsonl", "--system", "You answer in one short sentence."]
    training = ["--lora-rank", 8, "--max-steps", 8, "--batch-size", 4, "--output", tuned]
    hasten("finetune", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", *data, *training)
    return tuned


REAL_QUESTIONS = [QUESTION, "Translate into French: the 12 cafés are closed."]


def check_smollm2():
    tuned = tuned_smollm2()
    path = export(tuned)
    loaded = hf.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    loaded_tokenizer = hf.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    tokenizer = hf.AutoTokenizer.from_pretrained(tuned)
    with llama_cpp(path) as call:
        for text in HARD_TEXTS:
            assert call("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text), text
        for question in REAL_QUESTIONS:
            ours = generate(tuned, question, 100)
            messages = conversation(question)
            [choice] = call("/v1/chat/completions", messages=messages, max_tokens=100)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (ours["text"], "stop"), (choice, ours)
            inputs = loaded_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            output = loaded.generate(**inputs, max_new_tokens=100, do_sample=False)
            assert output[0, inputs["input_ids"].shape[1] :].tolist() == ours["token_ids"]
            print(ours["text"])


def check_ollama():
    variables = ["env", f"HOME={SCRATCH}", f"OLLAMA_MODELS={SCRATCH / 'models'}", "OLLAMA_NO_CLOUD=1"]
    ollama = []

    def start(port):
        ollama.extend([*variables, f"OLLAMA_HOST=127.0.0.1:{port}", os.environ["OLLAMA"]])
        return [*ollama, "serve"]

    def create(model):
        modelfile = export(model).with_name("Modelfile")
        done = subprocess.run([*ollama, "create", model.name, "-f", modelfile], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    with serving(start, "/api/version") as call:

        def chat(model, messages, **more):
            options = {"num_predict": 100, "num_thread": 1, "num_ctx": 512}
            return call("/api/chat", model=model.name, messages=messages, stream=False, options=options, **more)

        for tuned, prompt in tuned_models():
            create(tuned)
            for messages in CONVERSATIONS:
                theirs = chat(tuned, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
                assert theirs == prompt(messages), f"{tuned.name}: {theirs!r}"
        tuned = tuned_smollm2()
        create(tuned)
        for question in REAL_QUESTIONS:
            answer = chat(tuned, conversation(question))
            ours = generate(tuned, question, 100)
            assert (answer["message"]["content"], answer["done_reason"]) == (ours["text"], "stop"), (answer, ours)


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    globals()[f"check_{sys.argv[3]}"]()
