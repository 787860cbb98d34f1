"""Small helpers for tests of parts and chunks."""

MIB = 1 << 20


async def add(pins, path, content, **options):
    path.write_bytes(content)
    return await pins.add(path, **options)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls
