"""What a server can ask about cells and contexts."""

from collections.abc import Awaitable, Callable, Mapping

from sandfleet.models.guest.code import CellSpec, ContextList, ContextSpec
from sandfleet.models.guest.processes import OutputQuery

from ..session.actions import ActionRequest, Answer, EventStream, output_events, output_line
from ..session.state import OutputPiece
from .cell import RESULTS, SessionCell


def _lines(piece: OutputPiece) -> bytes:
    """A result is one event, however large."""
    if piece.stream != RESULTS:
        return output_line(piece)
    cursor, lines = piece.start, []
    for result in piece.data.splitlines(keepends=True):
        cursor += len(result)
        if result.startswith(b'{"is_value": '):  # or the client's cursor is not one that it was given
            lines.append(b'{"stream": "result", "cursor": %d, "result": %s}\n' % (cursor, result[:-1]))
    return b"".join(lines)


def _output(cell: SessionCell, reading: OutputQuery) -> EventStream:
    def conclude() -> Mapping[str, object]:
        cell.facts.delivered = True
        return {"cell": cell.status.model_dump(mode="json")}

    return EventStream(output_events(cell.facts.id, cell.outbox, reading, conclude, _lines))


async def run_cell(asked: ActionRequest) -> Answer:
    reading = OutputQuery.parse(asked.query)
    return _output(asked.session.code.submit(CellSpec.model_validate_json(asked.body)), reading)


async def cell_output(asked: ActionRequest) -> Answer:
    return _output(asked.session.code.cell(asked.id), OutputQuery.parse(asked.query))


async def interrupt_cell(asked: ActionRequest) -> Answer:
    asked.session.code.interrupt(cell := asked.session.code.cell(asked.id))
    return cell.status


async def create_context(asked: ActionRequest) -> Answer:
    return asked.session.code.create_context(ContextSpec.model_validate_json(asked.body)).status


async def contexts(asked: ActionRequest) -> Answer:
    return ContextList(contexts=[each.status for each in asked.session.code.contexts.values()])


async def restart_context(asked: ActionRequest) -> Answer:
    (context := asked.session.code.context(asked.id)).restart()
    return context.status


async def remove_context(asked: ActionRequest) -> Answer:
    asked.session.code.remove_context(asked.id)
    return None


CODE_ACTIONS: Mapping[str, Callable[[ActionRequest], Awaitable[Answer]]] = {
    action.__name__: action
    for action in (
        *(run_cell, cell_output, interrupt_cell),
        *(create_context, contexts, restart_context, remove_context),
    )
}
