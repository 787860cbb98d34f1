"""`audit --file`, which needs no server."""

import json

import pytest

from sandfleet.models.audit import GENESIS, digest
from sandfleet_cli.main import invoke


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])  # the second is that of PowerShell's >
def test_an_export_is_intact_however_the_shell_saved_it(tmp_path, capsys, encoding):
    lines, last = "", GENESIS
    for seq in (1, 2):
        last = digest(event := {"seq": seq, "prev": last})
        lines += json.dumps(event | {"hash": last}) + "\r\n"
    (export := tmp_path / "trail.jsonl").write_bytes(lines.encode(encoding))
    assert invoke(["audit", "--file", str(export)]) == 0
    assert capsys.readouterr().out == f"events 1 to 2 are intact, and end in {last}\n"
