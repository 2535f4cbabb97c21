"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sircplus_service.auth import ApiKeys
from sircplus_service.errors import MethodNotAllowedError, NotFoundError
from sircplus_service.middleware import RequestMiddleware, error_response
from sircplus_service.routes import open_inference, operations, page, predict
from sircplus_service.service import Service
from sircplus_service.shortcut import Shortcut


def create_app(service: Service) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with service.running():
            yield

    app = FastAPIOffline(  # /docs loads nothing from a CDN
        title="sircplus",
        summary="Image classification that knows when not to answer.",
        version=version("sircplus"),
        lifespan=lifespan,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={HTTPException: _no_such_route},
    )
    app.state.service = service
    keys = ApiKeys(service.settings.api_keys) if service.settings.api_keys else None
    app.add_middleware(RequestMiddleware, metrics=service.metrics)
    guarded = [Depends(keys)] if keys else []
    app.include_router(predict.router, dependencies=guarded)
    app.include_router(operations.router)
    app.include_router(open_inference.health_router)
    app.include_router(open_inference.router, dependencies=guarded)
    app.include_router(page.create_router(service.settings.samples))
    return Shortcut(app, predict.router, keys, service.metrics)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    kind = MethodNotAllowedError if error.status_code == 405 else NotFoundError
    response = error_response(request.scope, kind(f"{error.detail}. /docs lists the routes."))
    response.headers.update(error.headers or {})
    return response
