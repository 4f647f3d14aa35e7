"""Structured logs on standard error."""

import logging
import sys

import structlog

from steerq_server.config import Config


def configure_logging(config: Config) -> None:
    as_text = config.log_format == "text" or (config.log_format == "auto" and sys.stderr.isatty())
    stamps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        # A plain traceback: a rich one would show local variables, and so tokens and content.
        structlog.processors.format_exc_info,
    ]
    text = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(),
        repr_native_str=True,
        exception_formatter=structlog.dev.plain_traceback,
    )
    formatter = structlog.stdlib.ProcessorFormatter(
        processor=text if as_text else structlog.processors.JSONRenderer(),
        foreign_pre_chain=stamps,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    # Libraries say too much below a warning: URLs, and the parameters of statements.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("steerq_server").setLevel(config.log_level.upper())
    structlog.configure(
        processors=[*stamps, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
