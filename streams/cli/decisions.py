"""Terminal formatting of decisions."""

from typing import Any

import click

from streams.runtime.text import escape_control_characters

COLOURS = {"place": "green", "defer": "yellow", "stop": "magenta", "reject": "red"}
COLOURS |= dict.fromkeys(("power_cap", "throttle", "scale"), "cyan")


def format_decision(decision: dict[str, Any]) -> str:
    kind = str(decision.get("type"))
    subject = decision.get("job") or decision.get("node") or decision.get("region")
    if decision.get("pool", "default") != "default":
        subject = f"{decision['pool']}/{subject}"
    if decision.get("late_seconds"):
        label = click.style("end late", fg="red")
    else:
        label = click.style(f"{escape_control_characters(kind):<8}", fg=COLOURS.get(kind), dim=kind == "end")
    timestamp = escape_control_characters(decision.get("time"))[:19].replace("T", " ")
    subject = click.style(escape_control_characters(subject), bold=True)
    return f"{timestamp} {label} {subject}  {escape_control_characters(decision.get('reason'))}"
