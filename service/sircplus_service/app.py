"""The FastAPI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline

from sircplus_service.http.error_responses import HANDLERS
from sircplus_service.http.keys import ApiKeys
from sircplus_service.http.middleware import RequestMiddleware
from sircplus_service.routes import open_inference, operations, page, predict
from sircplus_service.service import Service


def create_app(service: Service) -> FastAPI:
    """An ordinary application: every request passes its middleware, router and dependencies."""
    app = FastAPIOffline(  # /docs loads nothing from a CDN
        title="sircplus",
        summary="Image classification that knows when not to answer.",
        version=version("sircplus"),
        lifespan=lambda _: service.running(),
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=HANDLERS,
    )
    app.state.service = service
    app.add_middleware(RequestMiddleware, metrics=service.metrics)
    keys = service.settings.api_keys
    guarded = [Depends(ApiKeys(keys))] if keys else []
    app.include_router(predict.router, dependencies=guarded)
    app.include_router(open_inference.router, dependencies=guarded)
    app.include_router(open_inference.health_router)
    app.include_router(operations.router)
    app.include_router(page.create_router(service.settings.samples))
    return app
