"""Commands, files and ports of a sandbox. Each route resumes a frozen one."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from sandfleet.models.guest.processes import (
    ID,
    LONGEST_HOLD,
    ConnectionSpec,
    FileStatus,
    InputQuery,
    InputStatus,
    OutputQuery,
    PathQuery,
    ProcessList,
    ProcessSpec,
    ProcessStatus,
    ReadQuery,
    Signal,
    Terminal,
    UploadQuery,
)

from ...sandbox_proxy import Proxy
from ...streams import BYTES, NDJSON, streaming

router = APIRouter(prefix="/sandboxes/{sandbox_id}", tags=["sandbox traffic"])

Id = Annotated[str, Path(pattern=ID)]
Reader = Annotated[str, Query(pattern=ID, description="The `reader` with which its output will be read")]
Hold = Annotated[
    float, Query(ge=0, le=LONGEST_HOLD, description="Seconds for which to keep all output for that reader")
]

_SMALL_FILE = 64 * 1024  # it can wait in memory and be sent again, which spares a connection to the worker
_BYTES_IN = {"requestBody": {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}}


@router.post("/exec", **streaming(NDJSON))
async def exec_command(
    spec: ProcessSpec, sandbox: Proxy, reader: Reader = "anonymous", hold: Hold = 30.0
) -> StreamingResponse:
    """Start a process and follow its output, in one request. The answer is that of the `output` route."""
    sandbox.hold_open()
    await sandbox.check_command(spec)
    reading = OutputQuery(follow=True, reader=reader, hold=hold)
    return await sandbox.stream("execute", NDJSON, options=reading, body=spec)


@router.post("/processes", response_model=ProcessStatus)
async def start_process(
    spec: ProcessSpec, sandbox: Proxy, reader: Reader = "anonymous", hold: Hold = 0.0
) -> Response:
    """Start a process in the background. One that the guest cannot start ends with 126 or 127."""
    await sandbox.check_command(spec)
    return await sandbox.call("start", options=OutputQuery(reader=reader, hold=hold), body=spec)


@router.get("/processes", response_model=ProcessList)
async def list_processes(sandbox: Proxy) -> Response:
    """Those that run and those that ended last, oldest first."""
    return await sandbox.call("processes")


@router.get("/processes/{process_id}", response_model=ProcessStatus)
async def get_process(process_id: Id, sandbox: Proxy) -> Response:
    """Whether it runs, or how it ended."""
    return await sandbox.call("process", id=process_id)


@router.get("/processes/{process_id}/output", **streaming(NDJSON))
async def get_output(
    process_id: Id, reading: Annotated[OutputQuery, Query()], sandbox: Proxy
) -> StreamingResponse:
    """One JSON line for each event, with `stream` and `cursor`.

    `stdout` and `stderr` carry base64 `data`, `dropped` the `size` of a gap, and `alive` the process's `id`.
    `end` carries its status as `process`. After any other last event, ask again with the last cursor.
    """
    if reading.follow and reading.wait != 0:
        sandbox.hold_open()
    return await sandbox.stream("output", NDJSON, id=process_id, options=reading)


@router.post("/processes/{process_id}/input", response_model=InputStatus, openapi_extra=_BYTES_IN)
async def write_input(
    process_id: Id, writing: Annotated[InputQuery, Query()], request: Request, sandbox: Proxy
) -> Response:
    """Add to the input of an interactive process. Bytes that it has taken before are skipped."""
    return await sandbox.call("write_input", id=process_id, options=writing, body=await request.body())


@router.post("/processes/{process_id}/kill", response_model=ProcessStatus)
async def kill_process(process_id: Id, sandbox: Proxy) -> Response:
    """Kill it with all that it started, and wait until it is gone. One that has ended stays as it is."""
    return await sandbox.call("kill", id=process_id)


@router.post("/processes/{process_id}/signal", response_model=ProcessStatus)
async def signal_process(process_id: Id, signal: Signal, sandbox: Proxy) -> Response:
    """Send a signal to its process group."""
    return await sandbox.call("signal", id=process_id, body=signal)


@router.post("/processes/{process_id}/resize", response_model=ProcessStatus)
async def resize_terminal(process_id: Id, size: Terminal, sandbox: Proxy) -> Response:
    """Set the size of its terminal."""
    return await sandbox.call("resize", id=process_id, body=size)


@router.get("/stat", response_model=FileStatus)
async def stat_file(where: Annotated[PathQuery, Query()], sandbox: Proxy) -> Response:
    """What is at a path. Links are followed, inside the guest."""
    return await sandbox.call("stat", options=where)


@router.get("/files", **streaming(BYTES))
async def read_file(what: Annotated[ReadQuery, Query()], sandbox: Proxy) -> StreamingResponse:
    """A file's bytes, or a folder as a tar. The guest writes that tar, so do not trust its names."""
    sandbox.hold_open()
    await sandbox.audit_file("sandbox.read", what)
    return await sandbox.stream("read", BYTES, options=what)


@router.put("/files", status_code=204, openapi_extra=_BYTES_IN)
async def write_file(what: Annotated[UploadQuery, Query()], request: Request, sandbox: Proxy) -> None:
    """Replace a file once the whole body has arrived, or unpack a tar. Missing folders are made."""
    sandbox.hold_open()
    await sandbox.audit_file("sandbox.write", what)
    if int(request.headers.get("content-length", _SMALL_FILE)) < _SMALL_FILE:
        await sandbox.call("write", options=what, body=await request.body())
    else:
        await sandbox.upload("write", what, request.stream())


@router.post("/connections", response_model=ConnectionSpec)
async def open_connection(spec: ConnectionSpec, sandbox: Proxy) -> Response:
    """Connect to a TCP port. It ends with a freeze, or when nobody has used it for two minutes."""
    await sandbox.audit("sandbox.connect", port=spec.port, service=spec.service)
    return await sandbox.call("connect", body=spec)


@router.get("/connections/{connection_id}/output", **streaming(NDJSON))
async def read_connection(
    connection_id: Id, sandbox: Proxy, cursor: Annotated[int, Query(ge=0)] = 0
) -> StreamingResponse:
    """Follow what the guest sends, as for a process. After a reset, `end` has an `error`."""
    sandbox.hold_open()
    reading = OutputQuery(cursor=cursor, follow=True)
    return await sandbox.stream("receive", NDJSON, id=connection_id, options=reading)


@router.post("/connections/{connection_id}/input", response_model=InputStatus, openapi_extra=_BYTES_IN)
async def write_connection(
    connection_id: Id, writing: Annotated[InputQuery, Query()], request: Request, sandbox: Proxy
) -> Response:
    """Send bytes to the guest. `close` ends this direction only."""
    return await sandbox.call("send", id=connection_id, options=writing, body=await request.body())


@router.delete("/connections/{connection_id}", status_code=204)
async def close_connection(connection_id: Id, sandbox: Proxy) -> None:
    """End both directions."""
    await sandbox.call("disconnect", id=connection_id)
