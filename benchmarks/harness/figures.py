"""Figures, their targets, and the table of their medians."""

from dataclasses import dataclass
from statistics import median

from .training import TrainingRun


@dataclass(frozen=True)
class Target:
    least: float | None = None
    most: float | None = None

    def is_met(self, value: float) -> bool:
        """A NaN meets no bound."""
        meets_least = self.least is None or value >= self.least
        meets_most = self.most is None or value <= self.most
        return meets_least and meets_most

    def describe(self, template: str = "{:g}") -> str:
        bounds = []
        if self.least is not None:
            bounds.append(f"at least {template.format(self.least)}")
        if self.most is not None:
            bounds.append(f"at most {template.format(self.most)}")
        return " and ".join(bounds)


NO_TARGET = Target()


@dataclass
class Figure:
    """One run's value of a row of the table. Figures of the same name are runs of the same row."""

    name: str
    value: float
    target: Target = NO_TARGET
    # What the value was computed from.
    detail: str = ""
    # Formats the value and the target.
    template: str = "{:.2f}"


def ratio(name: str, value: float, baseline: float, unit: str, target: Target = NO_TARGET, digits: int = 2) -> Figure:
    return Figure(name, value / baseline, target, f"{value:.{digits}f} and {baseline:.{digits}f} {unit}")


def speedup(name: str, our_time: float, peer_time: float, unit: str, target: Target) -> Figure:
    """The peer's time over ours. As in `ratio`, the detail gives hasten's side first."""
    return Figure(name, peer_time / our_time, target, f"{our_time:.2f} and {peer_time:.2f} {unit}")


def step_speedup(name: str, ours: TrainingRun, peer: TrainingRun, target: Target) -> Figure:
    return speedup(name, ours.seconds_per_step, peer.seconds_per_step, "s a step", target)


def step_time_ratio(name: str, run: TrainingRun, baseline: TrainingRun, target: Target = NO_TARGET) -> Figure:
    return ratio(name, run.seconds_per_step, baseline.seconds_per_step, "s a step", target)


def memory_ratio(name: str, peak_mb: float, baseline_mb: float, target: Target = NO_TARGET) -> Figure:
    return ratio(name, peak_mb, baseline_mb, "MB", target, digits=0)


def markdown_table(header: list[str], rows: list[list[str]]) -> list[str]:
    """The lines of a table, and a blank one."""

    def line(cells: list[str]) -> str:
        escaped = [" ".join(cell.replace("|", "\\|").split()) for cell in cells]
        return "| " + " | ".join(escaped) + " |"

    return [line(header), "|---" * len(header) + "|", *map(line, rows), ""]


class Row:
    """The runs of one figure. Their median must meet the target."""

    def __init__(self, runs: list[Figure]) -> None:
        self.runs = sorted(runs, key=lambda figure: figure.value)
        self.middle = self.runs[len(runs) // 2]
        self.median = median(figure.value for figure in runs)
        self.is_met = self.middle.target.is_met(self.median)

    def cells(self) -> dict[str, str]:
        template = self.middle.template
        value_range = ""
        if len(self.runs) > 1:
            value_range = f"{template.format(self.runs[0].value)} to {template.format(self.runs[-1].value)}"
        target = self.middle.target.describe(template)
        return {
            "What": self.middle.name,
            "Value": f"**{template.format(self.median)}**",
            "Range": value_range,
            "Target": target if self.is_met else f"{target}: **missed**",
            "From": self.middle.detail,
        }


def rows_table(rows: list[Row]) -> list[str]:
    """Columns that are empty in every row are left out."""
    all_cells = [row.cells() for row in rows]
    header = [column for column in all_cells[0] if any(cells[column] for cells in all_cells)]
    return markdown_table(header, [[cells[column] for column in header] for cells in all_cells])
