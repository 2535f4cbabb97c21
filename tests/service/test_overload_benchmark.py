"""The overload benchmark's bookkeeping. Its speed figures are not judged here."""

from collections import Counter

import uvloop

from benchmarks import overload
from benchmarks.load import NO_ANSWER, build_request, closed_loop
from tests.service.helpers import FaultyServer
from tests.support.processes import wait_until


def test_under_overload_all_is_answered_and_counted(bundle, samples, tmp_path):
    images = [path.read_bytes() for path in samples]
    with FaultyServer(bundle, tmp_path, "--max-queue", 4, "--request-timeout", 0.3) as server:
        with server.fault("hold"):
            run = uvloop.run(overload.overload(server, images, rate=300, seconds=1))
        wait_until(lambda: server.metric("sircplus_requests_total") == run.sent + run.abandoned)
        counted = overload.service_counts(server)
    tally = overload.client_counts(run.replies)
    assert len(run.replies) == run.sent
    assert NO_ANSWER not in {reply.status for reply in run.replies}
    assert min(run.abandoned, tally["code", "overloaded"], tally["code", "timeout"]) > 0
    assert overload.counters_agree(counted, tally, run.abandoned)
    assert not overload.counters_agree(counted + Counter([("status", "200")]), tally, run.abandoned)

    (reply,) = closed_loop(server.port, [build_request("/healthz")], clients=2)
    assert reply.status == NO_ANSWER
