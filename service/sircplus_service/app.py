"""The FastAPI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline

from sircplus_service.http.error_responses import HANDLERS
from sircplus_service.http.keys import ApiKeys
from sircplus_service.http.middleware import RequestMiddleware
from sircplus_service.http.open_inference_messages import HEADER_LENGTH
from sircplus_service.routes import feedback, open_inference, operations, page, predict, review
from sircplus_service.service import Service


def create_app(service: Service) -> FastAPI:
    """Build the application, with the routes and keys that the service's settings ask for."""
    settings = service.settings
    app = FastAPIOffline(  # /docs loads nothing from a CDN
        title="sircplus",
        summary="Image classification that knows when not to answer.",
        version=version("sircplus"),
        lifespan=lambda _: service.running(),
        root_path=settings.root_path,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=HANDLERS,
    )
    app.state.service = service
    guarded = [Depends(ApiKeys(settings.api_keys))] if settings.api_keys else []
    for router in (predict.router, open_inference.router, feedback.router, page.preview_router):
        app.include_router(router, dependencies=guarded)
    app.include_router(open_inference.health_router)
    app.include_router(operations.router)
    app.include_router(page.create_router(settings.samples, review=bool(settings.review_keys)))
    if keys := settings.review_keys:
        app.include_router(review.router, dependencies=[Depends(ApiKeys(keys, "review key"))])
    app.add_middleware(RequestMiddleware, metrics=service.metrics, timeout=settings.request_timeout)
    if settings.cors_origins:  # outermost, so that a page can read every error too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Retry-After", HEADER_LENGTH],
        )
    return app
