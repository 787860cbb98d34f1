"""A backend that runs its users' Python in microVMs, and hears of each end by webhook.

docs/guides/backends.md starts it and calls it. It trusts its callers: put your own login in front of /runs.
"""

import os
import sqlite3
from contextlib import asynccontextmanager, closing
from typing import Annotated

from fastapi import FastAPI, HTTPException, Path, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from sandfleet import AsyncClient, JobStatus, SandfleetError, verify_webhook

WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"]
WEBHOOK_URL = os.environ["WEBHOOK_URL"]  # of the route /webhook below, as the workers reach it
LARGEST_WEBHOOK = 32 * 1024 * 1024  # a job may list many artifacts

RunId = Annotated[str, Path(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class Submission(BaseModel):
    code: str


@asynccontextmanager
async def lifespan(app: FastAPI):
    with closing(sqlite3.connect("runs.db", isolation_level=None)) as db:
        db.row_factory = sqlite3.Row
        db.execute("CREATE TABLE IF NOT EXISTS runs (id PRIMARY KEY, job, state, exit_code, stdout, stderr)")
        async with AsyncClient(patience=10) as fleet:  # one client serves all requests
            yield {"db": db, "fleet": fleet}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(SandfleetError)
async def pass_on(request: Request, error: SandfleetError):
    """A refused token or a broken host is our trouble, not the caller's."""
    status = 502 if error.status in (401, 403, 500, 507) else error.status
    return JSONResponse({"detail": str(error), "retryable": error.retryable}, status)


@app.put("/runs/{run}", status_code=202)
async def start(run: RunId, submission: Submission, request: Request):
    """The caller names the run, so repeating this request never runs the code twice."""
    job = await request.state.fleet.submit(
        ["python3", "main.py"],
        files={"main.py": submission.code},
        timeout="30s",
        labels={"run": run},
        idempotency_key=f"run-{run}",
        webhook=WEBHOOK_URL,
    )
    # The webhook may have come first.
    request.state.db.execute(
        "INSERT OR IGNORE INTO runs (id, job, state) VALUES (?, ?, 'pending')", (run, job.id)
    )
    return await show(run, request)


@app.get("/runs/{run}")
async def show(run: RunId, request: Request):
    row = request.state.db.execute("SELECT * FROM runs WHERE id = ?", (run,)).fetchone()
    if row is None:
        raise HTTPException(404, f"there is no run {run}")
    return dict(row)


@app.post("/webhook", status_code=204)
async def receive(request: Request):
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_WEBHOOK:
            raise HTTPException(413)
    event = verify_webhook(body, request.headers, WEBHOOK_SECRET)
    if "run" in event.data.labels:
        record(request.state.db, event.data)


def record(db: sqlite3.Connection, job: JobStatus) -> None:
    """A webhook that arrives twice writes the same row twice."""
    row = (job.labels["run"], job.id, job.state, job.exit_code, job.stdout, job.stderr)
    db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?)", row)
