"""The page at `/`, and the sample images that it offers. Neither needs an API key."""

from importlib.resources import files
from itertools import islice
from pathlib import Path

from fastapi import APIRouter, Response

from sircplus.images.decoding import format_of
from sircplus.images.files import walk_images
from sircplus_service.errors import NotFoundError

MAX_SAMPLES = 48

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_TYPES = {
    "page.css": "text/css",
    "page.js": "text/javascript",
    "answer.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}


def create_router(folder: Path | None) -> APIRouter:
    """Samples are listed once and asked for by number, so no path comes from a caller."""
    router = APIRouter(include_in_schema=False)
    samples = list(islice(walk_images(folder), MAX_SAMPLES)) if folder else []

    @router.get("/")
    def page() -> Response:
        return _packaged("index.html", "text/html")

    @router.get("/page/{name}")
    def asset(name: str) -> Response:
        if name not in _TYPES:
            raise NotFoundError("The page has no such file.")
        return _packaged(name, _TYPES[name])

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
        kind = format_of(content)
        media_type = f"image/{kind.lower()}" if kind else "application/octet-stream"
        return Response(content, headers=_HEADERS, media_type=media_type)

    return router


def _packaged(name: str, media_type: str) -> Response:
    content = (files("sircplus_service") / "page" / name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=media_type)


def _readable(name: str) -> str:
    """A file's name need not be valid UTF-8, but JSON must."""
    return name.encode(errors="replace").decode()
