"""Listening on the port, and serving it from one process or several."""

import errno
import logging
import socket

from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_service.observability.logs import configure_logging
from sircplus_service.settings import Settings
from sircplus_service.supervisor import Supervisor

logger = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in flight."""
    configure_logging(settings.log_level)
    with _bind(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        if settings.worker_count == 1:
            from sircplus_service.worker import Worker  # a supervisor needs no web framework

            run = Worker(settings, listener).run
        else:
            Bundle.open(settings.bundle)  # so that a mistake is reported once, not by every worker
            run = Supervisor(settings, listener).run
        logger.info("Serving", extra={"url": url, "workers": settings.worker_count})
        run()


def _bind(host: str, port: int) -> socket.socket:
    """Listen on the port. It comes before the bundle loads, so that a mistake shows at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(
                f"Port {port} is in use. Stop what uses it, or choose another: --port {port + 1}"
            ) from error
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error}. Check --host and --port."
        ) from error
