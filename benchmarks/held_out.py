"""Trains with hasten and with transformers' Trainer under the same settings, and prints each one's held-out score.

The two sides draw their own order of examples, dropout masks and new layers.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.arguments import data_file, make_parser
from harness.figures import Figure, Target, ratio
from harness.jobs import CLASSIFY, TRANSLATE, Job
from harness.processes import run, script
from harness.runner import Part, Runner, run_parts

SIDES = ["hasten", "peer"]


@dataclass
class ScoredJob:
    job: Job
    score: str
    lr: float
    epochs: int


SCORED_JOBS = {
    "translate": ScoredJob(TRANSLATE, "bleu", lr=3e-4, epochs=1),
    "classify": ScoredJob(CLASSIFY, "accuracy", lr=1e-4, epochs=5),
}


def scores(runner: Runner) -> Iterator[Figure]:
    options = runner.options
    scored = SCORED_JOBS[options.job]
    flags = [*scored.job.task_flags(), f"--data={options.train}", f"--eval-data={options.test}"]
    flags += [f"--batch-size={scored.job.batch_size}", f"--lr={scored.lr}", f"--epochs={scored.epochs}"]
    after = {}
    for side in [options.only] if options.only else SIDES:
        with tempfile.TemporaryDirectory() as scratch:
            if side == "hasten":
                output = options.keep or scratch
                command = runner.hasten("finetune", "--device=cpu", "--json", "--overwrite", f"--output={output}")
            else:
                command = [*script("trainer_peer.py"), f"--output={scratch}"]
            report = run([*command, *flags]).json()
        after[side] = report["after"][scored.score]
        detail = f"{report['before'][scored.score]:.4g} before training"
        yield Figure(f"{options.job}, {side}: {scored.score}", after[side], detail=detail, template="{:.4g}")
    if not options.only:
        name = f"{options.job}: hasten's score, over the peer's"
        yield ratio(name, after["hasten"], after["peer"], scored.score, Target(least=0.95), digits=3)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("job", choices=list(SCORED_JOBS))
    parser.add_argument("train", type=data_file, help="JSON Lines with `fr` and `en`, or CSV with `text` and `label`")
    parser.add_argument("test", type=data_file)
    parser.add_argument("--only", choices=SIDES)
    parser.add_argument("--keep", type=Path, help="a folder for hasten's model and report")
    run_parts(parser, parser.parse_args(), [Part(scores)])


if __name__ == "__main__":
    main()
