"""Checks hasten's first record against transformers, for each chat template that TRL ships.

Usage: chat_templates.py HASTEN [TEMPLATE...]. It prints each fault, and then how many records were right.
"""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONFIG = json.loads((Path(__file__).parents[1] / "fixtures/smollm2/config.json").read_text())
MARKERS = re.compile(
    r"<[|\uff5c][^<>\s'\"{}]+[|\uff5c]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</?assistant>|\[gMASK\]|<sop>"
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# What transformers shows of these is a sign of whether the template wants parts, and not strings.
PROBE = [{"role": "user", "content": "Zebra?"}, {"role": "assistant", "content": "Quokka."}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **others):
    return {"role": "assistant", "content": text, **others}


def call(identifier, city):
    return {"id": identifier, "type": "function", "function": {"name": "forecast", "arguments": {"city": city}}}


def reply(identifier, text):
    return {"role": "tool", "tool_call_id": identifier, "name": "forecast", "content": text}


SYSTEM = {"role": "system", "content": "Given rules."}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Given place"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Given tool", "parameters": CITY}}]
# All that is given has the word "Given", and each answer has a word of its own that starts with "Own".
RECORDS = {
    "three turns": {
        "messages": [SYSTEM, *(turn for n in "ABC" for turn in [user(f"Given {n}?"), assistant(f"Own{n} answer.")])]
    },
    "answers in the questions": {
        "messages": [SYSTEM, *(turn for n in "AB" for turn in [user(f"Say Own{n}, Given"), assistant(f"Own{n}")])]
    },
    "inline reasoning": {
        "messages": [
            turn for n in "AB" for turn in [user(f"Given {n}?"), assistant(f"<think>\nOwnWhy{n}\n</think>\n\nOwn{n}.")]
        ]
    },
    "reasoning fields": {
        "messages": [
            user("Given A?"),
            assistant("OwnA.", reasoning_content="OwnWhyA"),
            user("Given B?"),
            assistant("OwnB.", reasoning="OwnWhyB"),
        ]
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            SYSTEM,
            user("Given weather?"),
            assistant("", tool_calls=[call("call00001", "OwnOslo")]),
            reply("call00001", "Given rain"),
            assistant("OwnRain."),
        ],
    },
    "many turns": {"messages": [turn for n in range(11) for turn in [user(f"Given {n}?"), assistant(f"Own{n}x.")]]},
    "a pair": {"prompt": "Given A?", "completion": "OwnA answer."},
}


def make_model(folder, template):
    """A byte-level tokenizer with the template's markers, whose merges could join a turn to what is around it."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("\u010a", "\u010a"), ("\u0120", "O"), (".", "\u010a")]
    pieces = alphabet + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(MARKERS.findall(template))))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "eos_token_id": tokenizer.eos_token_id}
    (folder / "config.json").write_text(json.dumps(CONFIG | sizes))
    return tokenizer


def with_parts(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def with_other_calls(messages):
    """Each other form of the same calls, of which a template may show only some."""
    for content in [{}, {"content": ""}]:
        for write in [dict, json.dumps]:
            changed = json.loads(json.dumps(messages))
            for message in (message for message in changed if "tool_calls" in message):
                del message["content"]
                message.update(content)
                for function in (entry["function"] for entry in message["tool_calls"]):
                    function["arguments"] = write(function["arguments"])
            yield changed


def render(tokenizer, messages, tools):
    """transformers' ids and its mask from `generation` blocks, or None if it refuses."""
    has_blocks = bool(re.search(r"{%-?\s*generation", tokenizer.chat_template))
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=has_blocks)
    except Exception:
        return None


def shows(tokenizer, rendered, word):
    return rendered is not None and word in tokenizer.decode(rendered["input_ids"])


def expected_cuts(tokenizer, record):
    """For each answer, what transformers gives for the conversation cut after it. None if it refuses any."""
    messages = record.get("messages") or [user(record["prompt"]), assistant(record["completion"])]
    tools = record.get("tools")
    if not shows(tokenizer, render(tokenizer, PROBE, None), "Quokka"):
        messages = with_parts(messages)
    if tools and not shows(tokenizer, render(tokenizer, messages[:3], tools), "OwnOslo"):
        forms = with_other_calls(messages)
        messages = next((it for it in forms if shows(tokenizer, render(tokenizer, it[:3], tools), "OwnOslo")), messages)
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    cuts = [(messages[at], render(tokenizer, messages[: at + 1], tools)) for at in answers]
    return None if any(rendered is None for _, rendered in cuts) else cuts


def stretches(example):
    """The positions of each run of trained tokens."""
    marks = "".join("x" if trained else " " for trained in example["trained"])
    return [range(*found.span()) for found in re.finditer("x+", marks)]


def find_faults(tokenizer, cuts, examples, warnings):
    def text(example, positions):
        return tokenizer.decode([example["ids"][at] for at in positions])

    trained = [(example, positions) for example in examples for positions in stretches(example)]
    if given := [text(*each) for each in trained if "Given" in text(*each)]:
        yield f"trains what was given: {given}"
    for message, rendered in cuts:
        ids = rendered["input_ids"]
        words = re.findall(r"Own\w+", json.dumps(message).replace("\\n", " "))
        shown = [word for word in words if shows(tokenizer, rendered, word)]
        if "assistant_masks" in rendered:
            marked = [token for token, mark in zip(ids, rendered["assistant_masks"], strict=True) if mark]
            shown = [word for word in shown if word in tokenizer.decode(marked)]
        if shown != words and not re.search("left out|not trained", warnings):
            yield f"says nothing of what the template drops: {words}"
        if not shown:
            continue
        holders = [each for each in trained if re.search(rf"\b{shown[0]}\b", text(*each))]
        if len(holders) != 1 or not all(word in text(*holders[0]) for word in shown):
            yield f"does not train {shown} once: {[text(*each) for each in trained]}"
            continue
        example, positions = holders[0]
        own = example["ids"][: positions.stop]
        # Where the template ends a turn with no token, the one that must follow is added.
        if own != ids[: len(own)] and tokenizer.decode(own[:-1]).rstrip() != tokenizer.decode(ids).rstrip():
            yield f"has other ids: {tokenizer.decode(own)!r} for {tokenizer.decode(ids)!r}"
        if example is examples[-1] and message is cuts[-1][0] and example["ids"] not in (ids, own):
            yield f"ends otherwise: {tokenizer.decode(example['ids'][-20:])!r} for {tokenizer.decode(ids[-20:])!r}"
        ending = text(example, positions).rstrip()
        if not any(ending.endswith(token) for token in tokenizer.get_added_vocab()):
            yield f"trains no end of turn: {ending!r}"
        if "assistant_masks" in rendered:
            marked = stretches({"trained": rendered["assistant_masks"]})[-1]
            if marked.start != positions.start or not set(marked) >= set(positions[:-1]):
                yield f"trains {text(example, positions)!r}, and not its generation block"


def dry_run(hasten, folder, record):
    data = folder / "data.jsonl"
    data.write_text(json.dumps(record) + "\n")
    flags = ["--model", folder, "--data", data, "--max-length", "8192", "--dry-run", "--json"]
    return subprocess.run([hasten, "finetune", *flags], capture_output=True, text=True)


def check(hasten, path):
    """For each record, its faults; or None where transformers refuses it."""
    outcomes = {}
    with tempfile.TemporaryDirectory() as name:
        tokenizer = make_model(Path(name), path.read_text())
        for kind, record in RECORDS.items():
            cuts = expected_cuts(tokenizer, record)
            if cuts is None:
                outcomes[kind] = None
                continue
            ran = dry_run(hasten, Path(name), record)
            if ran.returncode != 0:
                outcomes[kind] = [f"refuses: {ran.stderr}"]
                continue
            outcomes[kind] = list(find_faults(tokenizer, cuts, json.loads(ran.stdout)["first_record"], ran.stderr))
    return outcomes


def main():
    hasten, *names = sys.argv[1:]
    paths = [TEMPLATES / f"{name}.jinja" for name in names] or sorted(TEMPLATES.glob("*.jinja"))
    counts = {"templates": len(paths), "right": 0, "wrong": 0, "refused by transformers": 0}
    with ThreadPoolExecutor(2) as pool:
        for path, outcomes in zip(paths, pool.map(lambda path: check(hasten, path), paths), strict=True):
            for kind, faults in outcomes.items():
                counts["refused by transformers" if faults is None else "wrong" if faults else "right"] += 1
                for fault in faults or []:
                    print(f"{path.stem}, {kind}: {fault}", file=sys.stderr)
    print(json.dumps(counts))
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
