"""The pages at `/` and `/review`, and the samples. Of these only a preview needs a key."""

import html
from importlib.resources import files
from itertools import islice
from pathlib import Path

from fastapi import APIRouter, Request, Response

from sircplus.images.decoding import format_of
from sircplus.images.files import walk_images
from sircplus_service.errors import NotFoundError
from sircplus_service.routes.answering import preview

MAX_SAMPLES = 48
_PREVIEW_SIDE = 256

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'self'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_TYPES = {
    "page.css": "text/css",
    "review.css": "text/css",
    "page.js": "text/javascript",
    "answer.js": "text/javascript",
    "calls.js": "text/javascript",
    "review.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}


preview_router = APIRouter(include_in_schema=False)


@preview_router.post("/preview")
async def preview_upload(request: Request) -> Response:
    """For formats that the browser cannot show."""
    return picture_response(await preview(request, _PREVIEW_SIDE))


def picture_response(content: bytes) -> Response:
    """An image file, which nothing on the way may keep."""
    kind = format_of(content)
    media_type = f"image/{kind.lower()}" if kind else "application/octet-stream"
    return Response(
        content, headers=_HEADERS | {"Cache-Control": "no-store"}, media_type=media_type
    )


def create_router(folder: Path | None, *, review: bool) -> APIRouter:
    """Samples are listed once and asked for by number, so no path comes from a caller."""
    router = APIRouter(include_in_schema=False)
    samples = list(islice(walk_images(folder), MAX_SAMPLES)) if folder else []

    @router.get("/")
    def page(request: Request) -> Response:
        return _page(request, "index.html")

    @router.get("/review")
    def review_page(request: Request) -> Response:
        if not review:
            raise NotFoundError("The review page is off. It needs --review-keys.")
        return _page(request, "review.html")

    @router.get("/page/{name}")
    def asset(name: str) -> Response:
        if name not in _TYPES:
            raise NotFoundError("The page has no such file.")
        return Response(_packaged(name), headers=_HEADERS, media_type=_TYPES[name])

    @router.get("/samples")
    def list_samples() -> list[dict[str, str]]:
        return [
            {
                "name": _readable(path.name),
                "group": "" if path.parent == folder else _readable(path.parent.name),
                "url": f"samples/{number}",
            }
            for number, path in enumerate(samples)
        ]

    @router.get("/samples/{number}")
    def sample(number: str) -> Response:
        try:
            content = samples[int(number)].read_bytes()
        except (ValueError, IndexError, OSError):
            raise NotFoundError("There is no such sample.") from None
        return picture_response(content)

    return router


def _page(request: Request, name: str) -> Response:
    """Its URLs are relative, which alone would fail at a prefix typed without its last slash."""
    text = _packaged(name)
    if root := request.scope.get("root_path"):
        text = text.replace("<head>", f'<head><base href="{html.escape(root)}/">')
    return Response(text, headers=_HEADERS, media_type="text/html")


def _packaged(name: str) -> str:
    return (files("sircplus_service") / "page" / name).read_text("utf-8")


def _readable(name: str) -> str:
    """A file's name need not be valid UTF-8, but JSON must."""
    return name.encode(errors="replace").decode()
