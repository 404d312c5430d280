"""Compares each precision with fp32 on the real models. docs/precision.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt.
"""

from collections.abc import Iterator
from functools import partial

from harness.arguments import jobs_with_data, make_parser
from harness.figures import Figure, Target, memory_ratio, step_time_ratio
from harness.jobs import CHAT, TRANSLATE, WITHOUT_16_BITS, Job
from harness.runner import Part, Runner, run_parts
from harness.training import largest_loss_gap, train

JOBS = [TRANSLATE, CHAT]
SLOWDOWN = Target(most=1.3)
# Each with its precision and its environment variables.
TIMED_CASES = {
    "bf16 without 16-bit instructions": ("bf16", WITHOUT_16_BITS),
    "fp16 without 16-bit instructions": ("fp16", WITHOUT_16_BITS),
    "pure-bf16 without 16-bit instructions": ("pure-bf16", WITHOUT_16_BITS),
    "bf16 as this CPU is": ("bf16", {}),
}
PEER_TOLERANCE = 0.01
FP32_TOLERANCES = {"bf16": 0.05, "fp16": 0.01, "pure-bf16": 0.05, "fp8": 0.1}
COMPARED_STEPS = 50


def speed(job: Job, runner: Runner) -> Iterator[Figure]:
    in_fp32 = train(runner.finetune(job))
    for case, (precision, variables) in TIMED_CASES.items():
        ours = train(runner.finetune(job, f"--precision={precision}"), variables)
        yield step_time_ratio(f"{job.name}, {case}: time, over fp32's", ours, in_fp32, SLOWDOWN)
        yield memory_ratio(f"{job.name}, {case}: peak memory, over fp32's", ours.peak_mb, in_fp32.peak_mb)


def losses(job: Job, runner: Runner) -> Iterator[Figure]:
    peer = train(runner.peer(job, "--dropout=0", "--bf16"))
    ours = train(runner.finetune(job, "--dropout=0", "--precision=bf16"))
    name = f"{job.name}, bf16: largest distance from accelerate's bf16 over {len(peer.losses)} steps"
    yield Figure(name, largest_loss_gap(ours, peer), Target(most=PEER_TOLERANCE), template="{:.2%}")

    command = runner.finetune(job, "--dropout=0", f"--max-steps={COMPARED_STEPS}")
    in_fp32 = train(command)
    for precision, tolerance in FP32_TOLERANCES.items():
        ours = train([*command, f"--precision={precision}"])
        name = f"{job.name}, {precision}: largest distance from fp32 over {COMPARED_STEPS} steps"
        yield Figure(name, largest_loss_gap(ours, in_fp32), Target(most=tolerance), template="{:.2%}")


def main() -> None:
    parser = make_parser(__doc__, jobs=JOBS, runs=3)
    parser.add_argument("what", choices=["speed", "losses"])
    options = parser.parse_args()
    jobs = jobs_with_data(parser, options, JOBS)
    if options.what == "speed":
        parts = [Part(partial(speed, job), repeats=True) for job in jobs]
    else:
        parts = [Part(partial(losses, job)) for job in jobs]
    run_parts(parser, options, parts)


if __name__ == "__main__":
    main()
