"""Routes for orchestrators and Prometheus. They need no API key."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from sircplus_service.http.error_responses import documented
from sircplus_service.service import service_of

router = APIRouter(tags=["Operations"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    bundle_id: str


@router.get("/healthz", responses=documented(503), summary="Liveness", operation_id="liveness")
@router.get("/readyz", responses=documented(503), summary="Readiness", operation_id="readiness")
async def health(request: Request) -> Health:
    """200 once a bundle has passed its probes, and while the engine runs, also under overload."""
    service = service_of(request)
    service.health.check()
    return Health(bundle_id=service.bundle.classifier.manifest.id)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(request: Request) -> Response:
    """Prometheus metrics, summed over the worker processes."""
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
