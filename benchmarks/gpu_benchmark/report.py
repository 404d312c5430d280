"""The results, as JSON and as a page to read. Both are written again whenever a part ends."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from harness.figures import Target, markdown_table
from harness.processes import Json

Status = Literal["passed", "failed", "missed", "left out"]
SIMULATED = (
    "The device is simulated, the models are tiny and the peer is on the CPU. No figure here is a measure of speed."
)


@dataclass
class Result:
    """A part fills this in as it goes, so that a failure keeps what came before it."""

    name: str
    status: Status = "left out"
    # Why it did not pass.
    reason: str = "it has not run"
    seconds: float = 0.0
    # The lines of its section in the summary.
    lines: list[str] = field(default_factory=list)
    data: Json = field(default_factory=dict)

    def conclude(self, status: Status, reason: str = "") -> None:
        self.status = status
        self.reason = reason

    def section(self) -> str:
        reason = ["```", self.reason, "```"] if self.reason else []
        return "\n".join([f"## {self.name}: {self.status} ({self.seconds:.0f} s)", "", *self.lines, *reason, ""])


def ratio_cell(ratio: float | None, target: Target) -> str:
    if ratio is None:
        return "not measured"
    if not target.describe():
        return f"**{ratio:.2f}**"
    verdict = "met" if target.is_met(ratio) else "**missed**"
    return f"**{ratio:.2f}** ({target.describe()}: {verdict})"


class Report:
    def __init__(self, folder: Path, names: list[str], simulate: bool) -> None:
        self.folder = folder
        self.simulate = simulate
        self.results = {name: Result(name) for name in names}

    def write(self) -> None:
        results = list(self.results.values())
        whole = {"simulated": self.simulate, "parts": [asdict(result) for result in results]}
        sections = [result.section() for result in results if result.seconds]
        self.replace("results.json", json.dumps(whole, indent=1))
        self.replace("summary.md", "\n".join([self.overview(), *sections]))

    def replace(self, name: str, text: str) -> None:
        """A run that is killed leaves whole files."""
        partial = self.folder / f"{name}.partial"
        partial.write_text(text)
        partial.replace(self.folder / name)

    def overview(self) -> str:
        lines = ["# hasten beside transformers", ""]
        if self.simulate:
            lines += [SIMULATED, ""]
        else:
            lines += self.ratios()
        for status in ["passed", "failed", "missed", "left out"]:
            if names := [name for name, result in self.results.items() if result.status == status]:
                lines.append(f"- **{status.capitalize()}:** {', '.join(names)}")
        return "\n".join([*lines, ""])

    def ratios(self) -> list[str]:
        """Each job's ratios to each peer that it has met."""
        all_ratios = [result.data["ratios"] for result in self.results.values() if "ratios" in result.data]
        rows = sorted([it["job"], it["peer"], it["speed_cell"], it["memory_cell"]] for it in all_ratios)
        header = ["Job", "Peer", "Speed, over the peer's", "Peak memory, over the peer's"]
        return markdown_table(header, rows) if rows else []
