"""This module renders the templates in templates/, which escape every value that they are given."""

import base64
import hashlib
import time
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from orchestrator.common.format import format_bytes, format_duration, numbered, pluralize
from orchestrator.common.secrets import hide_secrets, without_secrets
from orchestrator.config.schema import Config
from orchestrator.config.values import Values, flatten, show, to_tree
from orchestrator.record.charts import format_tick
from orchestrator.record.held_out import format_loss
from strategies import Layout

TEMPLATES = Path(__file__).parent / "templates"


def render(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(now=time.time(), **values)
    return page.encode(errors="replace").decode()  # A file's name need not be valid Unicode.


def shown_values(config: Config) -> Values:
    """Returns the value of each key, without secrets. `submit.env` may hold some."""
    return {key: value for key, value in flatten(to_tree(config)).items() if key != "submit.env"}


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(TEMPLATES)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
    )
    filters: dict[str, Any] = {
        "duration": format_duration,
        "counted": pluralize,
        "numbered": numbered,
        "source": lambda path: Path(without_secrets(path).partition("?")[0]).name,
        "layout": Layout.from_dict,
        "gib": lambda size: format_bytes(size * 2**30),
        "number": format_number,
        "loss": format_loss,
        "tick": format_tick,
        "show": show,
        "hide_secrets": hide_secrets,
        "clock": lambda when: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(when)),
    }
    environment.filters |= filters
    # The page's Content-Security-Policy allows this script by its hash, and no other.
    script = (TEMPLATES / "live.js").read_text()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"live_script": script, "live_script_hash": digest}
    return environment
