import pytest

from tests.faults.harness import Harness
from tests.faults.nemesis import KINDS

_MUST_HAPPEN = {
    "message_queued",
    "message_folded",
    "message_edited",
    "message_cancelled",
    "queue_reordered",
    "steer_accepted",
    "steer_claimed",
    "steer_applied",
    "messages_released",
    "messages_sent_now",
    "run completed",
    "run aborted",
    "run lost",
    "run_attached",
    "handed out again",
    "repeated request",
    "exhaustive pull",
    "guest event",
    "stranger PERMISSION_DENIED",
    "former member PERMISSION_DENIED",
    "foreigner nothing",
    "impostor NOT_RUN_HOLDER",
}


@pytest.mark.timeout(400)
async def test_every_promise_is_kept_through_every_kind_of_fault(tmp_path):
    # Faults go on past their first round only until all of that has happened.
    harness = Harness(
        tmp_path, seed=1, seconds=120, enough=lambda report: report.work.keys() >= _MUST_HAPPEN
    )
    report = await harness.run()

    assert report.broken == {}
    assert report.complaints == []
    assert report.faults.keys() == KINDS.keys()
    assert _MUST_HAPPEN - report.work.keys() == set()
