"""A comparison in the terminal."""

import shlex

from rich.console import Console

from evalmatrix.render.analysis_text import print_sections
from evalmatrix.render.sections import Section, comparison_sections
from evalmatrix.results.compare import Comparison


def print_comparison(console: Console, comparison: Comparison) -> None:
    """Everything but the decision, which is the gate's to print as the last line."""
    sections = comparison_sections(comparison)
    if len(comparison.cells) or len(comparison.criteria):
        commands = [
            f"{name} case: evalmatrix show CASE --run {side.run_id} --store {shlex.quote(side.store)}"
            for name, side in (("A base", comparison.base), ("A new", comparison.new))
        ]
        sections.append(Section("Transcripts", commands))
    print_sections(console, sections)
    console.print()
