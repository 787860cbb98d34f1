import re
from pathlib import Path

from sandfleet_store.runtime.settings import _CLIENT_SETTINGS, Settings

PAGE = Path(__file__).resolve().parents[4] / "docs/reference/settings.md"


def test_the_page_has_one_row_for_each_setting_and_no_other():
    rows = re.findall(r"^\| `([a-z0-9_]+)` \|", PAGE.read_text(), re.MULTILINE)
    assert sorted(rows) == sorted([*Settings.model_fields, *_CLIENT_SETTINGS])
