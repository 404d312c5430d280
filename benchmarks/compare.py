"""Compares the real models' losses, without dropout, with those of another run of the same job.

`losses` compares hasten with its peer, and docs/performance.md gives the method. `simulated` compares simulated cards
with the CPU, and docs/devices.md gives the method. Run it with a Python that has the packages in .ci/requirements.txt.
"""

from collections.abc import Iterator
from functools import partial

from harness.arguments import jobs_with_data, make_parser, positive
from harness.figures import Figure, Target
from harness.jobs import CHAT, CPU_FP32, TRANSLATE, Job
from harness.processes import Failure
from harness.runner import Part, Runner, run_parts
from harness.training import largest_loss_gap, relative_gap, train

JOBS = [TRANSLATE, CHAT]
FIRST_LOSS_GAP = Target(most=1e-3)
LATER_LOSS_GAP = Target(most=1e-2)
SIMULATED_DEVICES = ["cuda", "xpu", "hpu"]
SIMULATED_GAPS = {"fp32": Target(most=1e-3), "bf16": Target(most=5e-2)}
SIMULATED_STEPS = 5


def losses(job: Job, runner: Runner) -> Iterator[Figure]:
    flags = ["--dropout=0", f"--max-steps={runner.options.steps or job.steps}"]
    ours = train(runner.finetune(job, *flags))
    peer = train(runner.peer(job, *flags))
    for step, (our_loss, peer_loss) in enumerate(zip(ours.losses, peer.losses, strict=True), 1):
        yield Figure(
            f"{job.name}, step {step}: the loss's distance from the peer's",
            relative_gap(our_loss, peer_loss),
            FIRST_LOSS_GAP if step == 1 else LATER_LOSS_GAP,
            detail=f"{our_loss:.6f} and {peer_loss:.6f}",
            template="{:.5%}",
        )


def simulated(job: Job, runner: Runner) -> Iterator[Figure]:
    """The jobs run with hasten's own batch size and schedule, as a user's would."""
    flags = [f"--data={runner.data(job)}", "--dropout=0", f"--max-steps={runner.options.steps or SIMULATED_STEPS}"]
    command = runner.hasten("finetune", *job.task_flags(), *flags)
    on_cpu = train([*command, *CPU_FP32])
    without_attention = []
    for device in SIMULATED_DEVICES:
        for precision, target in SIMULATED_GAPS.items():
            on_card = train([*command, f"--device={device}", "--simulate", f"--precision={precision}"])
            name = f"{job.name} on simulated {device} in {precision}"
            attention = on_card.process.stderr_lines("Attention: ")
            if not attention:
                without_attention.append(name)
            gap = largest_loss_gap(on_card, on_cpu)
            yield Figure(f"{name}: largest distance from the CPU's losses", gap, target, " ".join(attention), "{:.1e}")
    if without_attention:
        raise Failure(f"these runs did not say which attention they used: {', '.join(without_attention)}")


def main() -> None:
    comparisons = {"losses": losses, "simulated": simulated}
    parser = make_parser(__doc__, jobs=JOBS)
    parser.add_argument("what", choices=list(comparisons))
    parser.add_argument("--steps", type=positive, help=f"by default the job's own, or {SIMULATED_STEPS} if simulated")
    options = parser.parse_args()
    parts = [Part(partial(comparisons[options.what], job)) for job in jobs_with_data(parser, options, JOBS)]
    run_parts(parser, options, parts)


if __name__ == "__main__":
    main()
