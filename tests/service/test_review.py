"""The review folder."""

import errno
import json
import os
import shutil
from pathlib import Path

from sircplus.bundle.reading import read_manifest
from sircplus.review.layout import new_prediction_id
from sircplus_calibration import audit
from sircplus_calibration.data.datasets import read_dataset, read_named_sets
from sircplus_service.observability.metrics import Metrics
from sircplus_service.review.sampling import Sampler
from sircplus_service.settings import Settings
from tests.service.helpers import noise
from tests.support.processes import Server, wait_until


def files_in(folder):
    return [path for path in folder.rglob("[!.]*") if path.is_file()]


def test_by_default_nothing_is_written(bundle, tmp_path, monkeypatch, rejected):
    monkeypatch.chdir(tmp_path)
    before = sorted(bundle.parent.rglob("*"))
    with Server(bundle, env={"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}) as server:
        for _ in range(30):
            assert server.predict(rejected).json()["decision"] == "reject"
        assert server.client.post("/v1/predict", files={"file": noise(800)}).status_code == 200
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(bundle.parent.rglob("*")) == before


def test_images_are_kept_with_their_answers_as_a_data_set(bundle, tmp_path, answers):
    review = tmp_path / "review"
    options = ("--review-folder", review, "--review-rejected", 1, "--review-accepted", 1)
    with Server(bundle, *options) as server:
        server.predict(b"not an image")
        sent = {}
        for path in answers:
            files = {"file": ("../../escape.png", path.read_bytes())}
            sent[path.read_bytes()] = server.client.post("/v1/predict", files=files).json()

    assert list(tmp_path.iterdir()) == [review]
    sets = read_named_sets(review)
    assert sets.keys() == {"accepted", "rejected"}
    assert sum(map(len, sets.values())) == len(answers)
    for name, paths in sets.items():
        for path in paths:
            answer = json.loads(path.with_suffix(".json").read_text())
            assert answer.pop("kept_probability") == 1
            assert (path.name, answer) == (
                f"{answer['prediction_id']}.png",
                sent[path.read_bytes()],
            )
            assert name == f"{answer['decision']}ed"
    assert read_named_sets(review / "rejected") == {"rejected": sets["rejected"]}

    for label, path in zip("37", sets["accepted"], strict=False):
        (review / "accepted" / label).mkdir()
        shutil.move(path, review / "accepted" / label)
    assert read_dataset(review / "accepted").labels == ["3", "7"]


def test_a_full_disk_leaves_no_partial_file_and_stops_no_start(
    bundle, tmp_path, monkeypatch, answers, rejected
):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def no_record(draft, path):
        return full() if path.suffix == ".json" else draft.rename(path)

    def store():
        metrics = Metrics()
        review = Sampler(tmp_path, Settings(bundle=bundle, review_rejected=1), 10**6, metrics)
        answer = answers[rejected].model_copy(update={"prediction_id": new_prediction_id()})
        review.offer(rejected.read_bytes(), answer, read_manifest(bundle))
        review.close()
        return metrics.render().decode()

    assert '{result="stored"} 1' in store()
    kept = sorted((tmp_path / "rejected").iterdir())
    for owner, name, fault in ((Path, "replace", no_record), (os, "open", full)):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fault)
            assert '{result="failed"} 1' in store()
        assert sorted((tmp_path / "rejected").iterdir()) == kept
        assert int((tmp_path / ".size").read_text()) == sum(path.stat().st_size for path in kept)


def test_the_cap_holds_and_a_broken_folder_fails_no_request(bundle, tmp_path, accepted, rejected):
    def handled(count):
        wait_until(lambda: "sircplus_review_images_total{" in server.client.get("/metrics").text)
        wait_until(lambda: server.metric("sircplus_review_images_total") == count)

    cap = 0.01 * 2**20
    (tmp_path / "rejected").mkdir()
    (tmp_path / "rejected" / "earlier.png").write_bytes(bytes(3000))
    options = ("--review-max-mb", 0.01, "--review-rejected", 1, "--review-accepted", 0)
    with Server(bundle, "--review-folder", tmp_path, *options) as server:
        (tmp_path / ".size").write_text("damaged")
        for path in (accepted, rejected) * 20:
            server.predict(path).raise_for_status()
        handled(20)
        assert cap - 3000 < sum(path.stat().st_size for path in files_in(tmp_path)) <= cap
        assert server.metric("sircplus_review_images_total", result="full") > 0
        assert not (tmp_path / "accepted").exists()
        dropped = 20 + server.metric("sircplus_review_images_total", result="full")
        wait_until(lambda: f"missed about {dropped:.0f} " in "".join(audit(tmp_path).warnings))

        shutil.rmtree(tmp_path / "rejected")
        (tmp_path / "rejected").touch()
        assert server.predict(rejected).status_code == 200
        handled(21)
        assert server.metric("sircplus_review_images_total", result="failed") == 1
