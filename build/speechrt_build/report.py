"""Reports what a build measured, as text for the terminal and as a page with a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from speechrt_build.checks import Check

REPORT_FILE = "report.md"
PLOT_FILE = "errors.png"
_SMALLEST_SHOWN = 1e-8
_TIMING_HEADING = "\n## Timing\n\n"


@dataclass(frozen=True)
class Report:
    """The checks of one verification, with tables that show the precision of each part."""

    checks: list[Check]
    #: The main table has a header, then a row for each of the network's blocks.
    blocks: list[list[str]]
    #: For each probe, this holds the relative L2 from FP32 as [steps, blocks].
    errors: dict[str, Tensor]
    #: The second table has a header, then a row for each other network that was audited. It may be empty.
    other_networks: list[list[str]] = field(default_factory=list)

    @property
    def fault(self) -> str | None:
        """A description of the first check that failed, or None if all passed."""
        return next(filter(None, (check.fault for check in self.checks)), None)

    def text(self) -> str:
        """Returns the tables as Markdown that also reads well in a terminal."""
        checks = [[c.name, f"{c.error:.1e}", f"{c.limit:g}", "FAILED" if c.fault else "passed"] for c in self.checks]
        tables = self.blocks, self.other_networks, [["check", "from FP32", "limit", "result"], *checks]
        return "\n\n".join(map(table, filter(None, tables)))

    def save(self, folder: Path, title: str, parts: Mapping[str, str]) -> None:
        """Writes the page and its plot. `parts` has the file that each part of the model came from."""
        legend = "Peaks are the largest magnitudes in FP32; FP16 ends at 65,504. Errors are relative L2 from FP32."
        page = f"# {title}\n\n"
        if parts:  # The lines are indented as code, so that no file's name is read as markup.
            lines = "".join(f"    {name}: {file}\n" for name, file in parts.items())
            page += f"The weights came from these files:\n\n{lines}\n"
        page += f"{legend}\n\n{self.text()}\n"
        if self.errors:
            page += f"\n![Error by step and block]({PLOT_FILE})\n"
            self._plot(folder / PLOT_FILE)
        (folder / REPORT_FILE).write_text(page, encoding="utf-8")

    def _plot(self, path: Path) -> None:
        from matplotlib import colormaps
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure

        names = [row[0] for row in self.blocks[1:]]
        figure = Figure(figsize=(1.5 + 2.8 * len(self.errors), 2 + 0.2 * len(names)), layout="constrained")
        panels = figure.subplots(1, len(self.errors), sharey=True, squeeze=False)[0]
        shown = [errors.clamp(min=_SMALLEST_SHOWN) for errors in self.errors.values()]
        finite = [value for errors in shown for value in errors[errors.isfinite()].tolist()] or [1.0]
        colours = colormaps["viridis"].with_extremes(bad="red")
        scale = LogNorm(min(finite) / 1.1, max(finite) * 1.1)
        for panel, probe, errors in zip(panels, self.errors, shown, strict=True):
            extent = 0.5, len(errors) + 0.5, len(names) - 0.5, -0.5
            image = panel.imshow(errors.T.numpy(), colours, scale, aspect="auto", extent=extent)
            panel.set(title=probe, xlabel="Euler step")
        panels[0].set_yticks(range(len(names)), names)
        figure.colorbar(image, ax=list(panels), label="from FP32 (red: not finite)")
        figure.savefig(path)


def set_timing_section(folder: Path, text: str) -> None:
    """Ends the folder's report with `text`, in place of any earlier timing."""
    path = folder / REPORT_FILE
    page = path.read_text(encoding="utf-8") if path.exists() else ""
    path.write_text(f"{page.partition(_TIMING_HEADING)[0]}{_TIMING_HEADING}{text}\n", encoding="utf-8")


def table(rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table with aligned columns. The first row is its header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
