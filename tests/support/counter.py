"""A process whose state lives only in its memory: a random word, and a count that it prints with it."""

from tests.support.processes import wait_until

COUNT = 'word=$(head -c 16 /dev/urandom | md5sum | cut -c 1-32); n=0; while :; do n=$((n + 1)); echo "$word $n"; sleep 0.1; done'  # noqa: E501


def counted(process):
    """Its word and its count, having checked that its output has every line exactly once."""
    lines = b"".join(chunk.data for chunk in process.logs()).decode().split("\n")[:-1]
    word = lines[0].split()[0] if lines else None
    assert lines == [f"{word} {n + 1}" for n in range(len(lines))]
    return word, len(lines)


def counts_on(process):
    """Wait for a new line, and return the word."""
    before = counted(process)[1]
    wait_until(lambda: counted(process)[1] > before, "the counter to go on", 120)
    return counted(process)[0]
