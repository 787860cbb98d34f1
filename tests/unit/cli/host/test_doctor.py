from sandfleet_cli.host import doctor
from sandfleet_templates import system


def test_a_missing_skopeo_is_named_though_jobs_run_without_it(tmp_path, monkeypatch):
    def finding():
        return next(found for found in doctor.examine() if found.name == "skopeo")

    for name in ("PATH", "SANDFLEET_HOME", "SANDFLEET_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("SANDFLEET_URL", raising=False)
    monkeypatch.setattr(system, "_SBIN", [])
    assert (finding().status, "install the system package skopeo" in finding().detail) == ("note", True)
    (tmp_path / "skopeo").touch(0o755)
    assert finding().status == "ok"
