"""The examples run as their headers say."""

from tests.support.guides import CHECKOUT


def test_the_job_file_runs_from_any_folder(embedded, tmp_path):
    done = embedded.cli("run", "-f", CHECKOUT / "examples/job.yaml", "--out", "out", cwd=tmp_path, check=True)
    assert done.stdout.startswith(b"Hello from Linux")
    assert (tmp_path / "out/report.txt").read_text().startswith("Counted 27 words")
