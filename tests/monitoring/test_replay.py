"""Real photographs through the real service, and the real rules on the counters that result."""

import bisect
import random
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from sircplus.images.files import walk_images
from sircplus.parallel import batched
from tests.deploy.programs import program
from tests.monitoring.promtool import difference, series_name
from tests.support.processes import Server

# A request a second, at Compose's scrape interval.
SECONDS_A_SCRAPE = REQUESTS_A_SCRAPE = 5
MIXED_REQUESTS = 500


def scrape(server):
    samples = {
        series_name(sample.name, **sample.labels): sample.value
        for family in text_string_to_metric_families(server.client.get("/metrics").text)
        if family.name.startswith("sircplus") and family.type != "histogram"
        for sample in family.samples
        if "label" not in sample.labels
    }
    return samples | {series_name("up"): 1}


def replay(server, paths):
    with ThreadPoolExecutor(REQUESTS_A_SCRAPE) as pool:
        for group in batched(paths, REQUESTS_A_SCRAPE):
            assert all(response.is_success for response in pool.map(server.predict, group))
            yield scrape(server)


def as_series(scrapes):
    return {name: [each.get(name, "_") for each in scrapes] for name in scrapes[-1]}


def test_only_the_mix_with_foreign_images_raises_the_rejection_alert(data, request):
    program("promtool")  # before the bundle, which takes minutes
    chance = random.Random(0)
    familiar, foreign = (list(walk_images(data / "imagenet" / name)) for name in ("test", "ood"))
    chance.shuffle(familiar)
    share = round(0.3 * MIXED_REQUESTS)
    mix = chance.sample(foreign, share) + chance.sample(familiar, MIXED_REQUESTS - share)
    chance.shuffle(mix)

    def has_fired(requests):
        seen = scrapes[: start + requests // REQUESTS_A_SCRAPE]
        complaint = difference(as_series(seen), [], step=SECONDS_A_SCRAPE)
        return 'alertname="SircplusRejectionHigh"' in complaint

    with Server(request.getfixturevalue("resnet_bundle")) as server:
        scrapes = [scrape(server), *replay(server, familiar)]
        assert not difference(as_series(scrapes), [], step=SECONDS_A_SCRAPE)
        start, sent = len(scrapes), 0
        while not has_fired(sent):
            assert sent < MIXED_REQUESTS, "the alert has not fired"
            scrapes += replay(server, mix[sent : sent + 100])
            sent += 100

    moments = range(0, sent + 1, REQUESTS_A_SCRAPE)
    first = moments[bisect.bisect_left(moments, True, key=has_fired)]
    print(f"SircplusRejectionHigh fired after {first} requests of the mix")
