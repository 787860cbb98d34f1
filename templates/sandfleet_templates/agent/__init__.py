"""The guest agent: PID 1 of every VM. Standard library only, and described in docs/internals/guest.md.

The host imports `link` and `messages`, so that both ends of the channel share one implementation.
"""
