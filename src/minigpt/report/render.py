"""Rendering the templates into one self-contained HTML file, with all user text escaped."""

import base64
import functools
import hashlib
import math
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from minigpt.console import escape_control_characters, format_duration
from minigpt.report.formatting import format_compact, format_percent, format_setting
from minigpt.report.spans import escape_whitespace
from minigpt.source_names import get_source_name

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("common.js", "charts.js", "predictions.js", "attention.js")
_STYLES = ("page.css", "figures.css")


@functools.cache
def _get_environment() -> jinja2.Environment:
    """It keeps the compiled templates, which a sweep renders for every run."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        each.__name__: each
        for each in (format_compact, format_duration, format_percent, format_setting, escape_whitespace)
    }
    environment.filters["file_name"] = get_source_name
    environment.filters |= {"commas": "{:,.0f}".format, "exp": lambda loss: math.exp(min(loss, 700))}
    return environment


def render_template(template: str, **content: Any) -> str:
    style, script = _concatenate_files(_STYLES), _concatenate_files(_SCRIPTS)
    # The Content-Security-Policy allows only this style sheet and this script, and no requests.
    policy = (
        f"default-src 'none'; style-src '{_compute_csp_hash(style)}'; "
        f"script-src '{_compute_csp_hash(script)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    return (
        _get_environment().get_template(template).render(policy=policy, style=style, script=script, **content)
    )


def _concatenate_files(names: tuple[str, ...]) -> Markup:
    return Markup("\n".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in names))


def _compute_csp_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
