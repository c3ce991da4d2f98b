"""Writes the op table of counting.md from the registry: python -m docs.op_table"""

from pathlib import Path

from pytest_nnperf.subjects.onnx.counting.registry import FORMULAS

MARK = "<!-- The rest of this page is written by `python -m docs.op_table`. -->\n"


def table():
    groups = {}
    for (domain, op_type), formula in FORMULAS.items():
        if formula.owner is None:
            groups.setdefault((formula.cost.__module__, formula.summary), {}).setdefault(domain, []).append(op_type)
    lines = ["| Ops | Cost of one call |", "|---|---|"]
    for (_, summary), domains in sorted(groups.items(), key=lambda item: item[0][0]):
        names = [f"*{domain}:* " * bool(domain) + ", ".join(sorted(domains[domain])) for domain in sorted(domains)]
        lines.append(f"| {'<br>'.join(names)} | {summary} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    page = Path(__file__).with_name("counting.md")
    page.write_text(page.read_text("utf-8").partition(MARK)[0] + MARK + "\n" + table(), "utf-8")
