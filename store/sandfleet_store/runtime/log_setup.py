"""The logs of Sandfleet's own processes: structlog on standard error, libraries included."""

import logging
import sys

import structlog

_NOISY_LIBRARIES = ("celery", "kombu", "botocore", "boto3", "urllib3", "httpx", "httpcore", "uvicorn")


def _is_not_a_deliberate_abort(record: logging.LogRecord) -> bool:
    """The server breaks a response off on purpose, and logs the cause itself."""
    return "returned without completing response" not in str(record.msg)


def configure(level: str, form: str) -> None:
    """`form` is `json`, `text`, or `auto` for text on a terminal and JSON elsewhere."""
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    terminal = sys.stderr.isatty()
    render: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=structlog.dev.plain_traceback)
        if form == "text" or (form == "auto" and terminal)
        else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler(sys.stderr)
    formatter = structlog.stdlib.ProcessorFormatter
    handler.setFormatter(
        formatter(foreign_pre_chain=shared, processors=[formatter.remove_processors_meta, render])
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.raiseExceptions = False  # a full disk must not turn every log line into a traceback
    logging.captureWarnings(True)
    for name in _NOISY_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("uvicorn.error").addFilter(_is_not_a_deliberate_abort)
    structlog.configure(
        processors=[*shared, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.make_filtering_bound_logger(level.upper()),
        cache_logger_on_first_use=True,
    )
