"""For tests of `run_code`."""

SECRET = "hunter2&<hunter2>"


def value(box, code, **options):
    """The value of a cell that must succeed."""
    cell = box.run_code(code, **options)
    assert (cell.error, cell.timed_out, cell.truncated, cell.state_lost) == (None, False, False, False), cell
    return cell.text
