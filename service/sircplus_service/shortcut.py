"""A way past FastAPI's layers, which cost more than a small network or a refusal does."""

from fastapi import APIRouter, FastAPI, Request
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from sircplus_service.auth import ApiKeys
from sircplus_service.metrics import Metrics
from sircplus_service.middleware import RequestMiddleware


class Shortcut:
    """Calls the POST endpoints of `router` itself, and leaves all else to `app`."""

    def __init__(
        self, app: FastAPI, router: APIRouter, keys: ApiKeys | None, metrics: Metrics
    ) -> None:
        self._app = app
        self._keys = keys
        self._direct = RequestMiddleware(self._call_endpoint, metrics)
        self._routes = {
            route.path: route
            for route in router.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_direct = scope.get("method") == "POST" and scope["path"] in self._routes
        await (self._direct if is_direct else self._app)(scope, receive, send)

    async def _call_endpoint(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.update(app=self._app, route=self._routes[scope["path"]])
        request = Request(scope, receive)
        if self._keys:
            await self._keys(request)
        response = await scope["route"].endpoint(request)
        await response(scope, receive, send)
