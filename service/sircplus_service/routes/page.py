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
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_FILES = {file.name: file for file in (files("sircplus_service") / "page").iterdir()}

preview_router = APIRouter(include_in_schema=False)


@preview_router.post("/preview")
async def preview_upload(request: Request) -> Response:
    """A thumbnail of the image sent, for formats that the browser cannot show."""
    return picture_response(await preview(request, _PREVIEW_SIDE))


def picture_response(content: bytes) -> Response:
    """A response with an image file, which no cache may keep."""
    kind = format_of(content)
    media_type = f"image/{kind.lower()}" if kind else "application/octet-stream"
    return Response(
        content, headers=_HEADERS | {"Cache-Control": "no-store"}, media_type=media_type
    )


def create_router(folder: Path | None, *, review: bool) -> APIRouter:
    """The pages' routes. Samples are asked for by number, so that no path comes from a caller."""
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
        if name not in _PAGE_FILES or not (media_type := _TYPES.get(Path(name).suffix)):
            raise NotFoundError("The page has no such file.")
        return Response(_PAGE_FILES[name].read_bytes(), headers=_HEADERS, media_type=media_type)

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
    """An HTML page. Under a prefix it gets a <base>, as the last slash may not have been typed."""
    text = _PAGE_FILES[name].read_text("utf-8")
    if root := request.scope.get("root_path"):
        text = text.replace("<head>", f'<head><base href="{html.escape(root)}/">')
    return Response(text, headers=_HEADERS, media_type="text/html")


def _readable(name: str) -> str:
    """A file's name as valid UTF-8, which JSON requires."""
    return name.encode(errors="replace").decode()
