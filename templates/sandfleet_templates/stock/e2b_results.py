"""An IPython extension that gives results the forms that E2B's SDKs expect.

It is copied into `e2b-code`, so it imports nothing of ours, and a change makes a new version of that.
"""

import json
import sys
from contextlib import suppress
from functools import wraps
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.display import display

# Beyond these a form is left out, or the whole result would be too large to send.
_LONGEST = 6 * 2**20
_MOST_VALUES = 500_000


def _plain(value: Any) -> Any:
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError


def _plain_or_text(value: Any) -> Any:
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    with suppress(TypeError):
        return _plain(value)
    return str(value)


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class _AsJson(BaseFormatter):  # type: ignore[misc]
    """A value that has no such form is still shown in its others."""

    def __call__(self, value: object) -> str | None:
        with suppress(Exception):
            text = self.encode(value)
            return text if text and len(text) <= _LONGEST else None
        return None

    def encode(self, value: Any) -> str | None:
        raise NotImplementedError


class _Columns(_AsJson):
    def encode(self, value: Any) -> str | None:
        if not _is_a(value, "pandas", "DataFrame") or value.size > _MOST_VALUES:
            return None
        return json.dumps({str(name): each.tolist() for name, each in value.items()}, default=_plain_or_text)


class _Chart(_AsJson):
    def encode(self, value: Any) -> str | None:
        if not _is_a(value, "matplotlib.figure", "Figure"):
            return None
        from e2b_charts import chart_figure_to_dict

        chart = chart_figure_to_dict(value)
        return json.dumps(chart, default=_plain_or_text) if chart else None


def _collection(value: Any) -> Any:
    if hasattr(value, "_repr_json_"):
        return value._repr_json_()
    with suppress(TypeError, ValueError, RecursionError):
        text = json.dumps(value, default=_plain)
        return json.loads(text) if len(text) <= _LONGEST else None
    return None


def _show_images() -> None:
    """Those that a cell shows, and those that it saves by name."""
    from PIL import Image, ImageShow

    ImageShow.register(ImageShow.IPythonViewer(), order=0)
    save = Image.Image.save

    @wraps(save)
    def save_and_show(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            display(image)

    Image.Image.save = save_and_show


def load_ipython_extension(shell: Any) -> None:
    formatters = shell.display_formatter.formatters
    formatters["e2b/data"], formatters["e2b/chart"] = _Columns(), _Chart()
    formatters["text/plain"].max_seq_length = 0
    for kind in (dict, list):
        formatters["application/json"].for_type(kind, _collection)
    with suppress(ImportError):
        _show_images()
