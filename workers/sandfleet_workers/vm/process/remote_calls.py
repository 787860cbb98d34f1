"""Makes system calls in the name of a child process, on x86-64. All of this blocks.

The child's first thread is stopped as it enters a call of its own. It makes ours in its place, and then
goes back to make its own.
"""

import contextlib
import ctypes
import errno
import os
import signal
from collections.abc import Callable, Iterator

_GET_REGISTERS, _SET_REGISTERS, _DETACH, _TO_NEXT_CALL = 12, 13, 17, 24
_SEIZE, _INTERRUPT = 0x4206, 0x4207
_MARK_CALLS, _TRACE_SECCOMP = 0x01, 0x80
_AT_A_CALL = signal.SIGTRAP | 0x80
_RESULT, _FIRST_ARGUMENT, _NUMBER, _INSTRUCTION = 10, 14, 15, 16  # rax, rdi, orig_rax and rip
_SYSCALL_LENGTH = 2

_Registers = ctypes.c_long * 27
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


@contextlib.contextmanager
def remote_calls(pid: int) -> Iterator[Callable[[int, int], int]]:
    """Gives a function that takes a call's number and its one argument. Stay in one thread."""

    def ptrace(request: int, data: object = 0) -> None:
        if _libc.ptrace(request, pid, None, data) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))

    def wait() -> int:
        """An exit is left for the child's owner to collect."""
        event = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if event is None or event.si_code != os.CLD_TRAPPED:
            raise OSError(errno.ESRCH, os.strerror(errno.ESRCH))
        return event.si_status

    def advance() -> "ctypes.Array[ctypes.c_long]":
        """To the next entry to a call, or exit from one."""
        ptrace(_TO_NEXT_CALL)
        while (status := wait()) != _AT_A_CALL:
            ptrace(_TO_NEXT_CALL, status if status < signal.NSIG else 0)  # a signal, or else an event
        ptrace(_GET_REGISTERS, registers := _Registers())
        return registers

    def call(number: int, argument: int) -> int:
        theirs = advance()
        ours = _Registers(*theirs)
        ours[_NUMBER], ours[_FIRST_ARGUMENT] = number, argument
        ptrace(_SET_REGISTERS, ours)
        result = int(advance()[_RESULT])
        theirs[_RESULT] = theirs[_NUMBER]
        theirs[_INSTRUCTION] -= _SYSCALL_LENGTH
        ptrace(_SET_REGISTERS, theirs)
        if result < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    ptrace(_SEIZE, _MARK_CALLS | _TRACE_SECCOMP)
    try:
        ptrace(_INTERRUPT)
        while (status := wait()) < signal.NSIG:  # a signal came first
            ptrace(_INTERRUPT)
            ptrace(_TO_NEXT_CALL, status)
        yield call
    finally:
        with contextlib.suppress(ProcessLookupError):
            ptrace(_DETACH)
