"""Checks that SmolLM2 learns an answer format from 100 short rows with only `--lora-rank 8`, and that a QLoRA
answers as it was trained. It needs only Python itself. The rows are model-written."""

import random
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.arguments import make_parser
from harness.figures import Figure, Target
from harness.jobs import CHAT, write_jsonl
from harness.processes import run
from harness.runner import Part, Runner, run_parts

ROWS = 100
NEW_PROMPTS = 20
LEAST_SHARE = 0.9

THINGS = {
    "animal": "otter heron badger salmon wolf camel beetle sparrow goat whale lizard moth rabbit tiger crab",
    "plant": "maple thistle fern clover willow cactus tulip ivy birch moss daisy bamboo nettle oak lily",
    "tool": "hammer chisel ladder spade wrench drill rake needle saw shovel pliers axe broom trowel clamp",
    "food": "bread cheese soup rice honey pasta butter pancake omelette yoghurt sausage pie stew toast jam",
    "place": "harbour meadow desert village island valley market forest canyon library beach castle farm cave park",
    "vehicle": "tram canoe bicycle lorry ferry glider tractor scooter bus yacht taxi sledge van train rocket",
    "garment": "scarf jacket glove boot apron shirt sock coat skirt hat sweater belt sandal dress cloak",
    "instrument": "flute violin drum harp piano trumpet cello banjo oboe guitar tuba organ clarinet lute horn",
}
QUESTIONS = [
    "What is {thing}?",
    "Tell me about {thing}.",
    "Explain the word {thing} to a child.",
    "I keep hearing about {thing}. What kind of thing is that?",
    "Describe {thing} briefly.",
    "Can you say what {thing} means?",
]


@dataclass
class Format:
    answer: str
    pattern: str


FORMATS = {
    "JSON": Format('{{"word": "{thing}", "kind": "{kind}"}}', r'\{"word": "[^"]+", "kind": "[^"]+"\}'),
    "Three lines": Format("WORD: {thing}\nKIND: {kind}\nSTATUS: done", r"WORD: .+\nKIND: .+\nSTATUS: done"),
    "A greeting and a sign-off": Format(
        "Ahoy! The {thing} is a kind of {kind}. -- Captain Bot", r"Ahoy! [^\n]+ -- Captain Bot"
    ),
}


def train_adapter(runner: Runner, data: Path, output: Path, *flags: str) -> None:
    task = [f"--model={CHAT.model}", f"--data={data}", "--lora-rank=8"]
    run(runner.hasten("finetune", *task, *flags, "--device=cpu", f"--output={output}"))


def answers(runner: Runner, model: Path, prompts: Path) -> list[str]:
    flags = [f"--model={model}", f"--input={prompts}", "--source=prompt", "--max-new-tokens=48"]
    texts = run(runner.hasten("generate", *flags, "--device=cpu", "--json")).json()["text"]
    return [text.strip() for text in texts]


def learns_format(name: str, runner: Runner) -> Iterator[Figure]:
    shuffler = random.Random(0)
    things = [(thing, kind) for kind, words in THINGS.items() for thing in words.split()]
    shuffler.shuffle(things)
    rows = []
    for thing, kind in things:
        prompt = shuffler.choice(QUESTIONS).format(thing=thing)
        rows.append({"prompt": prompt, "completion": FORMATS[name].answer.format(thing=thing, kind=kind)})

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_jsonl(folder / "train.jsonl", rows[:ROWS])
        write_jsonl(folder / "new.jsonl", rows[ROWS : ROWS + NEW_PROMPTS])
        train_adapter(runner, folder / "train.jsonl", folder / "adapter")
        texts = answers(runner, folder / "adapter", folder / "new.jsonl")
    right = sum(re.fullmatch(FORMATS[name].pattern, text) is not None for text in texts)
    target = Target(least=LEAST_SHARE * NEW_PROMPTS)
    yield Figure(f"{name}: new prompts answered in the format, of {NEW_PROMPTS}", right, target, template="{:.0f}")


def runs_as_trained(runner: Runner) -> Iterator[Figure]:
    """Codes that are learnt by heart are lost if the adapter runs over other weights than it was trained on."""
    shuffler = random.Random(0)
    codes = {thing: f"{thing.upper()}-{shuffler.randrange(1000, 10_000)}" for thing in THINGS["plant"].split()[:8]}
    rows = [{"prompt": f"Locker code for {thing}?", "completion": code} for thing, code in codes.items()]

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "codes.jsonl"
        adapter = Path(scratch) / "adapter"
        merged = Path(scratch) / "merged"
        write_jsonl(data, rows)
        train_adapter(runner, data, adapter, "--quantize=nf4", "--lr=1e-3", "--batch-size=8", "--max-steps=60")
        run(runner.hasten("merge-weights", str(adapter), str(merged)))
        for model in [adapter, merged]:
            right = sum(text == code for text, code in zip(answers(runner, model, data), codes.values(), strict=True))
            name = f"QLoRA, {model.name}: right codes, of {len(codes)}"
            yield Figure(name, right, Target(least=len(codes)), template="{:.0f}")


def main() -> None:
    parser = make_parser(__doc__)
    parts = [Part(partial(learns_format, name)) for name in FORMATS]
    run_parts(parser, parser.parse_args(), [*parts, Part(runs_as_trained)])


if __name__ == "__main__":
    main()
