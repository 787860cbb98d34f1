"""Cells of code in a sandbox, and the contexts that keep their state. Each route resumes a frozen one."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from sandfleet.models.guest.code import PROGRAMS, CellSpec, CellStatus, CodeContext, ContextList, ContextSpec
from sandfleet.models.guest.processes import OutputQuery

from ...sandbox_proxy import Proxy
from ...streams import NDJSON, streaming
from .traffic import Hold, Id, Reader

router = APIRouter(prefix="/sandboxes/{sandbox_id}", tags=["sandbox code"])


@router.post("/cells", **streaming(NDJSON))
async def run_code(
    spec: CellSpec, sandbox: Proxy, reader: Reader = "anonymous", hold: Hold = 30.0
) -> StreamingResponse:
    """Run a cell after those that its context has already. The answer is that of the `output` route."""
    sandbox.hold_open()
    argv, context = [PROGRAMS[spec.language], spec.code], spec.context or spec.language
    await sandbox.check_program(argv, "sandbox.code", cell=spec.id, context=context)
    reading = OutputQuery(follow=True, reader=reader, hold=hold)
    return await sandbox.stream("run_cell", NDJSON, options=reading, body=spec)


@router.get("/cells/{cell_id}/output", **streaming(NDJSON))
async def get_cell_output(
    cell_id: Id, reading: Annotated[OutputQuery, Query()], sandbox: Proxy
) -> StreamingResponse:
    """The events of a process's output, and one more: `result`.

    Its field `result` has `is_value`, and `data` by media type. Images and PDF are in base64.
    `end` carries the cell's status as `cell`, in the form that the `interrupt` route answers with.
    """
    if reading.follow and reading.wait != 0:
        sandbox.hold_open()
    return await sandbox.stream("cell_output", NDJSON, id=cell_id, options=reading)


@router.post("/cells/{cell_id}/interrupt", response_model=CellStatus)
async def interrupt_cell(cell_id: Id, sandbox: Proxy) -> Response:
    """Stop it as its timeout would, without waiting for its end. One that has ended stays as it is."""
    return await sandbox.call("interrupt_cell", id=cell_id)


@router.post("/contexts", response_model=CodeContext)
async def create_context(spec: ContextSpec, sandbox: Proxy) -> Response:
    """Make a context with its own folder, variables and user. Its kernel starts with its first cell."""
    await sandbox.audit("sandbox.context", context=spec.id, user=spec.user)
    return await sandbox.call("create_context", body=spec)


@router.get("/contexts", response_model=ContextList)
async def list_contexts(sandbox: Proxy) -> Response:
    """Oldest first."""
    return await sandbox.call("contexts")


@router.post("/contexts/{context_id}/restart", response_model=CodeContext)
async def restart_context(context_id: Id, sandbox: Proxy) -> Response:
    """Kill its kernel, with all that it started. Its unfinished cells fail, and the next gets a new one."""
    return await sandbox.call("restart_context", id=context_id)


@router.delete("/contexts/{context_id}", status_code=204)
async def remove_context(context_id: Id, sandbox: Proxy) -> None:
    """Like a restart, after which the context is gone."""
    await sandbox.call("remove_context", id=context_id)
