"""Checks that SmolLM2 learns an answer format from 100 short rows with only `--lora-rank 8`, and that a QLoRA
answers as it was trained. It needs only Python itself. The rows are model-written."""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, NEW_PROMPTS, LEAST_SHARE = 100, 20, 0.9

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


def write(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def run(hasten: Path, *arguments: object) -> Any:
    command = [str(hasten), *map(str, arguments), "--device=cpu", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def answers(hasten: Path, model: Path, prompts: Path) -> list[str]:
    texts = run(hasten, "generate", "--model", model, "--input", prompts, "--source=prompt", "--max-new-tokens=48")
    return [text.strip() for text in texts["text"]]


def learns_format(hasten: Path, name: str, folder: Path) -> bool:
    shuffler = random.Random(0)
    things = [(thing, kind) for kind, words in THINGS.items() for thing in words.split()]
    shuffler.shuffle(things)
    rows = []
    for thing, kind in things:
        prompt = shuffler.choice(QUESTIONS).format(thing=thing)
        rows.append({"prompt": prompt, "completion": FORMATS[name].answer.format(thing=thing, kind=kind)})
    data = write(folder / "train.jsonl", rows[:ROWS])
    prompts = write(folder / "new.jsonl", rows[ROWS : ROWS + NEW_PROMPTS])

    run(hasten, "finetune", "--model", MODEL, "--data", data, "--lora-rank=8", "--output", folder / "out")
    texts = answers(hasten, folder / "out", prompts)
    right = sum(re.fullmatch(FORMATS[name].pattern, text) is not None for text in texts)
    print(f"{name}: {right} of {NEW_PROMPTS} new prompts are answered in the format", flush=True)
    return right >= LEAST_SHARE * NEW_PROMPTS


def runs_as_trained(hasten: Path, folder: Path) -> bool:
    """Codes that are learnt by heart are lost if the adapter runs over other weights than it was trained on."""
    shuffler = random.Random(0)
    codes = {thing: f"{thing.upper()}-{shuffler.randrange(1000, 10_000)}" for thing in THINGS["plant"].split()[:8]}
    rows = [{"prompt": f"Locker code for {thing}?", "completion": code} for thing, code in codes.items()]
    data = write(folder / "codes.jsonl", rows)
    adapter = folder / "adapter"
    merged = folder / "merged"

    settings = ["--lora-rank=8", "--quantize=nf4", "--lr=1e-3", "--batch-size=8", "--max-steps=60"]
    run(hasten, "finetune", "--model", MODEL, "--data", data, *settings, "--output", adapter)
    subprocess.run([hasten, "merge-weights", adapter, merged], check=True)
    counts = []
    for model in [adapter, merged]:
        right = sum(text == code for text, code in zip(answers(hasten, model, data), codes.values(), strict=True))
        print(f"QLoRA, {model.name}: {right} of {len(codes)} codes are right", flush=True)
        counts.append(right)
    return min(counts) == len(codes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hasten", type=Path, default=Path(__file__).parent.parent / "target/release/hasten")
    hasten = parser.parse_args().hasten
    passed = []
    for name in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            passed.append(learns_format(hasten, name, Path(folder)))
    with tempfile.TemporaryDirectory() as folder:
        passed.append(runs_as_trained(hasten, Path(folder)))
    if not all(passed):
        sys.exit("A model did not learn what it should")


if __name__ == "__main__":
    main()
