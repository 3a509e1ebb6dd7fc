"""Formatting of numbers and settings for the report."""

import re
from typing import Any

from minigpt.source_names import get_source_name
from minigpt.urls import redact_urls


def format_compact(value: float) -> str:
    """Three significant digits: 8.97M, 4.61, 0.001, 3e-05."""
    value = float(f"{value:.3g}")
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def format_percent(fraction: float) -> str:
    if 0 < fraction < 0.0001:
        return "<0.01%"
    return f"{fraction:.{0 if fraction >= 0.1 else 1 if fraction >= 0.01 else 2}%}"


def format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(format_setting, value)) or "none"
    if isinstance(value, str):
        return get_source_name(value) if re.match(r"/.|\w+:[/\\]", value) else redact_urls(value)
    return "none" if value is None else str(value).lower()
