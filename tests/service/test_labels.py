"""Labels from callers and reviewers, through real services that share a folder."""

import io
import json
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from PIL import Image
from pydantic import ValidationError

from sircplus.bundle.manifest import content_id
from sircplus.review.folder import Label, ReviewReader
from sircplus.review.layout import new_prediction_id
from sircplus_calibration import audit
from sircplus_service.settings import Settings
from tests.service.helpers import assert_error, encoded
from tests.support.processes import Server, wait_until
from tests.support.reviews import RELEASED

CALLER, REVIEWER = {"X-API-Key": "caller"}, {"X-API-Key": "reviewer"}


def reviewing(bundle, folder, *options):
    keys = {"SIRCPLUS_API_KEYS": "caller", "SIRCPLUS_REVIEW_KEYS": "reviewer"}
    shares = ("--review-accepted", 1, "--review-rejected", 1)
    return Server(bundle, "--review-folder", folder, *shares, *options, env=keys)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It begins as the released version left it."""
    return shutil.copytree(RELEASED, tmp_path_factory.mktemp("labels") / "review")


@pytest.fixture(scope="module")
def replica(bundle, folder):
    with reviewing(bundle, folder, "--review-max-mb", 5) as server:
        yield server


def read(folder):
    return ReviewReader(folder).read()


def store(server, folder, image):
    key = server.predict(image, headers=CALLER).json()["prediction_id"]
    wait_until(lambda: list(folder.glob(f"*ed/{key}.json")))
    return key


def volunteer(server, key, label):
    body = {"prediction_id": key, "label": label}
    return server.client.post("/v1/feedback", json=body, headers=CALLER)


def review(server, key, label):
    return server.client.put(f"/review/labels/{key}", json={"label": label}, headers=REVIEWER)


def test_each_image_has_an_id_of_its_own(server, image):
    files, same = [("file", image)] * 3, {"X-Request-ID": "same"}
    results = server.client.post("/v1/predict/batch", files=files, headers=same).json()["results"]
    assert len({result["prediction_id"] for result in results}) == 3


def test_without_a_folder_feedback_is_counted_and_the_page_is_off(server, image):
    before = server.metric("sircplus_feedback_total", result="only_counted")
    receipt = volunteer(server, server.predict(image).json()["prediction_id"], None).json()
    assert (receipt["image_stored"], receipt["label_stored"]) == (False, False)
    assert server.metric("sircplus_feedback_total", result="only_counted") == before + 1
    assert_error(server.client.get("/review"), 404, "not_found", "--review-keys")
    assert_error(server.client.get("/review/images"), 404, "not_found")


def test_labels_are_corrected_and_undone_and_a_reviewers_wins(replica, folder, image):
    key = replica.predict(image, headers=CALLER).json()["prediction_id"]
    assert volunteer(replica, key, 3).json()["image_stored"]  # without waiting for the writer
    steps = [
        (lambda: None, Label("3", volunteered=True)),
        (lambda: volunteer(replica, key, None), Label(None, volunteered=True)),
        (lambda: review(replica, key, "4"), Label("4")),
        (lambda: review(replica, key, "5"), Label("5")),
        (lambda: volunteer(replica, key, "6"), Label("5")),
        (lambda: replica.client.delete(f"/review/labels/{key}", headers=REVIEWER), ("6", True)),
        (lambda: replica.client.delete(f"/v1/feedback/{key}", headers=CALLER), None),
    ]
    reader = ReviewReader(folder)
    wait_until(lambda: reader.read().find(key))
    for step, expected in steps:
        step()
        assert reader.read().find(key).label == expected


@pytest.mark.parametrize(
    ("body", "naming"),
    [
        ('{"prediction_id": "ID"}', "label: Field required"),
        ('{"prediction_id": "ID", "label": "(none)"}', "send null"),
        ('{"prediction_id": "ID", "label": "7 "}', "nearest is '7'"),
        ('{"prediction_id": "../ID", "label": "7"}', "prediction_id"),
        ('{"prediction_id": "ID\\n", "label": "7"}', "prediction_id"),
    ],
)
def test_bad_feedback(server, body, naming):
    response = server.client.post("/v1/feedback", content=body.replace("ID", new_prediction_id()))
    assert_error(response, 422, "invalid_request", naming)


def test_feedback_without_an_image_cannot_fill_the_disk(replica, folder):
    before, keys = read(folder).labels_without_image, [new_prediction_id() for _ in range(130)]
    kept = [volunteer(replica, key, "1").json()["label_stored"] for key in keys]
    assert kept == [True] * 100 + [False] * 30
    assert volunteer(replica, keys[0], "2").json()["label_stored"]
    assert read(folder).labels_without_image == before + 130


def test_only_a_review_key_reads_or_labels_images(replica, folder, image):
    key = store(replica, folder, image)
    routes = [("GET", "images"), ("GET", f"images/{key}")]
    for method, path in [*routes, ("PUT", f"labels/{key}"), ("DELETE", f"labels/{key}")]:
        for headers in ({}, CALLER):
            response = replica.client.request(method, f"/review/{path}", headers=headers)
            assert_error(response, 401, "unauthorized", "review key")
    assert replica.predict(image, headers=REVIEWER).status_code == 401
    assert_error(review(replica, new_prediction_id(), "1"), 404, "not_found")


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs a review-folder"), ({"review_folder": "r", "api_keys": "a,b"}, "API key too")],
)
def test_unsafe_review_keys_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        Settings(bundle="b", review_keys="b", **options)


def test_any_format_is_shown_at_a_bounded_size(replica, folder):
    key = store(replica, folder, encoded(Image.new("RGB", (2000, 100), "red"), "TIFF"))
    response = replica.client.get(f"/review/images/{key}", headers=REVIEWER)
    shown = Image.open(io.BytesIO(response.content))
    assert (shown.format, shown.size) == ("JPEG", (1280, 64))
    assert shown.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=3)
    assert response.headers["cache-control"] == "no-store"


def test_a_label_that_cannot_be_saved_is_not_acknowledged(replica, folder, image):
    key = store(replica, folder, image)
    (folder / f"labels/{key}.json").mkdir(parents=True)
    assert_error(review(replica, key, "1"), 503, "review_folder_failed")
    (folder / f"labels/{key}.json").rmdir()


def test_every_image_is_handed_out_and_the_gauges_follow(replica, folder, image):
    """The released version's images too, and those that a caller has labelled."""
    volunteer(replica, store(replica, folder, image), "9")
    while tasks := replica.client.get("/review/images", headers=REVIEWER).json()["images"]:
        for task in tasks:
            review(replica, task["prediction_id"], None).raise_for_status()
    found = audit(folder, review_accepted=1, review_rejected=1)
    assert (found.waiting, found.accepted_error.value) == (0, pytest.approx(1))
    (served,) = (each for each in found.bundles.values() if each.promise)
    low = served.accepted_error.low
    wait_until(lambda: math.isclose(replica.metric("sircplus_accepted_error", figure="low"), low))
    wait_until(lambda: replica.metric("sircplus_labels_waiting") == 0)


def test_a_kill_loses_no_acknowledged_label(bundle, replica, folder, image):
    """One replica is killed while eight clients label what the other has stored."""
    keys = [store(replica, folder, image) for _ in range(24)]
    allowed, enough = {key: {None} for key in keys}, threading.Semaphore(0)

    def label_until_killed(number):
        send, volunteered = (volunteer, True) if number % 2 else (review, False)
        with suppress(httpx.TransportError):
            for turn in range(10_000):
                key, label = keys[number + 8 * (turn % 3)], Label(str(turn % 10), volunteered)
                allowed[key].add(label)  # it may be saved, and not yet acknowledged
                send(victim, key, label.name).raise_for_status()
                allowed[key] = {label}
                enough.release()

    with reviewing(bundle, folder) as victim, ThreadPoolExecutor(8) as pool:
        clients = pool.map(label_until_killed, range(8))
        assert all(enough.acquire(timeout=60) for _ in range(120))
        victim.process.kill()
        list(clients)
    after = read(folder)
    assert [key for key in keys if after.find(key).label not in allowed[key]] == []
    assert not after.damaged


def test_the_label_that_an_older_bundle_answers_is_taken_back(bundle, digits, tmp_path):
    document = json.loads((shutil.copytree(bundle, tmp_path / "old") / "manifest.json").read_text())
    document["classes"][3] = "dore\u0301"
    (tmp_path / "old/manifest.json").write_text(json.dumps(document | {"id": content_id(document)}))
    with Server(tmp_path / "old") as server:
        answer = server.predict(digits / "samples/clean/digit-3.png").json()
        given = {"prediction_id": answer["prediction_id"], "label": answer["prediction"]["label"]}
        assert given["label"] == "dore\u0301"
        assert server.client.post("/v1/feedback", json=given).status_code == 200
