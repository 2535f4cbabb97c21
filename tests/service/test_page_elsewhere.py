"""In a browser: behind a path prefix, from another origin, and with the service gone."""

import shutil
import signal
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from pydantic import ValidationError

from sircplus_service.settings import Settings
from tests.support.processes import Server

PREFIX = "/team/digits"
FETCH = """async ([url, key, bytes]) => {
    const options = { method: "POST", body: new Uint8Array(bytes), headers: { "X-API-Key": key } };
    const response = await fetch(url, options).catch(() => null);
    const body = await response?.json();
    return body && [body.decision ?? body.code, response.headers.has("X-Request-ID")];
}"""


@contextmanager
def proxy():
    """Another origin. It passes PREFIX on to its `target`, without that prefix."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, content = 200, {"content-type": "text/html"}, b"<p>Another site"
            if self.path.startswith(PREFIX):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                path = self.path.removeprefix(PREFIX) or "/"
                answer = site.target.client.request(
                    self.command, path, content=body, headers=dict(self.headers)
                )
                status, headers, content = answer.status_code, answer.headers, answer.content
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        site = SimpleNamespace(url=f"http://127.0.0.1:{listener.server_port}")
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield site
        listener.shutdown()


@pytest.fixture(scope="module")
def site(bundle, tmp_path_factory):
    with proxy() as site:
        options = ["--root-path", f"{PREFIX}/", "--cors-origins", f"{site.url}/", "--api-keys", "k"]
        options += ["--review-folder", tmp_path_factory.mktemp("site"), "--review-keys", "r"]
        with Server(bundle, *options, "--review-accepted", 1) as site.target:
            yield site


def test_the_pages_and_the_docs_behind_a_prefix(visit, site, accepted):
    page = visit(site, PREFIX)
    page.get_by_label("API key").fill("k")
    page.keyboard.press("Enter")
    page.set_input_files("#files", accepted)
    expect(page.locator(".verdict")).to_have_text("✓ Accept")
    expect(page.locator(".curl")).to_contain_text(f"{site.url}{PREFIX}/v1/predict")
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/predict/batch")).to_be_visible()

    page.goto(f"{site.url}{PREFIX}/review")
    page.get_by_label("review key").fill("r")
    page.keyboard.press("Enter")
    expect(page.locator("#picture")).to_be_visible()
    # A proxy may as well leave the prefix on.
    assert site.target.client.get(f"{PREFIX}/openapi.json").json()["servers"] == [{"url": PREFIX}]


def test_only_a_listed_origin_may_call(browser, site, server, image):
    def called(origin, service, key):
        page.goto(origin)
        return page.evaluate(FETCH, [f"{service.url}/v1/predict", key, list(image)])

    with browser.new_page() as page, proxy() as unlisted:
        assert called(site.url, site.target, "k") == ["accept", True]
        assert called(site.url, site.target, "wrong") == ["unauthorized", True]
        assert called(unlisted.url, site.target, "k") is None
        assert called(site.url, server, "k") is None


@pytest.mark.parametrize(
    "option",
    [
        {"cors_origins": "example.com"},
        {"cors_origins": "https://example.com/app"},
        {"root_path": "https://example.com/app"},
        {"root_path": "v1/"},
    ],
)
def test_an_origin_or_prefix_that_could_never_work_is_refused(option):
    with pytest.raises(ValidationError):
        Settings(bundle="bundle", **option)


def test_a_phone_through_a_hang_a_stop_and_a_restart(visit, bundle, accepted, tmp_path):
    for number in range(48):
        shutil.copy(accepted, tmp_path / f"{number:02}.png")

    def tap(name, saying):
        page.get_by_title(name).click()
        expect(newest).to_contain_text(saying)
        expect(newest.locator(".verdict")).to_be_in_viewport()

    with Server(bundle, "--samples", tmp_path) as first:
        page = visit(first, viewport={"width": 360, "height": 640})
        newest, notice = page.locator(".card").first, page.locator("#notice")
        tap("00.png", "Accept")
        assert page.locator("#samples").bounding_box()["height"] < 320
        (tmp_path / "01.png").unlink()
        tap("01.png", "no longer has this sample")
        assert first.metric("sircplus_errors_total") == 0
        first.process.send_signal(signal.SIGSTOP)
        try:
            tap("02.png", "cannot be reached")
        finally:
            first.process.send_signal(signal.SIGCONT)
        expect(notice).to_be_hidden()
    tap("03.png", "cannot be reached")
    expect(notice).to_be_in_viewport()
    with Server(bundle, "--samples", tmp_path, "--port", first.port):
        expect(notice).to_be_hidden()
        tap("04.png", "Accept")
    expect(page.locator("#tally")).to_have_text("2 accepted, 3 failed")
