"""A backend that gives each customer a sandbox, runs their code in it, and shows their chart and their site.

docs/guides/workspaces.md starts it. It trusts its callers: put your own login in front of /customers.
"""

import base64
from contextlib import asynccontextmanager
from pathlib import Path as File
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Path, Request
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel

from sandfleet import AsyncClient, AsyncSandbox, SandfleetError

HERE = File(__file__).parent
DEV_SERVER = (HERE / "dev_server.py").read_text()
STARTER = {
    "site/index.html": '<link rel="stylesheet" href="/style.css"><h1>Your site</h1>',
    "site/style.css": "h1 { color: teal }",
}

Customer = Annotated[str, Path(pattern=r"^[a-z0-9-]{1,64}$")]


class Submission(BaseModel):
    code: str


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with AsyncClient(patience=10) as fleet:
        yield {"fleet": fleet}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(SandfleetError)
async def pass_on(request: Request, error: SandfleetError):
    """A refused token or a broken host is our trouble, not the customer's."""
    status = 502 if error.status in (401, 403, 500, 507) else error.status
    return JSONResponse({"detail": str(error), "retryable": error.retryable}, status)


async def sandbox_of(customer: Customer, request: Request) -> AsyncSandbox:
    """The key finds the same sandbox every time, so this service needs no database."""
    return await request.state.fleet.sandbox(
        template="data",
        files=STARTER,
        labels={"customer": customer},
        idempotency_key=f"customer-{customer}",
    )


Box = Annotated[AsyncSandbox, Depends(sandbox_of)]


@app.get("/customers/{customer}/")
async def show_page(customer: Customer):
    return FileResponse(HERE / "workspace.html")


@app.post("/customers/{customer}/cells")
async def run_cell(submission: Submission, box: Box):
    """Of the rich results it passes on only PNG. HTML and SVG could run scripts on this service's origin."""
    cell = await box.run_code(submission.code, timeout="2m")
    output = (cell.stdout + cell.stderr).decode(errors="replace")
    output += cell.error.traceback if cell.error else cell.text or ""
    charts = [base64.b64encode(each["image/png"]).decode() for each in cell.results if "image/png" in each]
    return {"output": output, "charts": charts}


@app.post("/customers/{customer}/preview")
async def open_preview(box: Box):
    started = await box.exec(["python3", "-"], stdin=DEV_SERVER, timeout="2m")
    if started.exit_code:
        raise HTTPException(502, "the site's server did not start")
    return {"url": await box.url(8000, expires="1h")}
