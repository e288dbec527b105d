"""A worker that describes itself only in part."""

from tests.support.stub import reply
from tests.support.waiting import eventually


async def test_facts_that_are_missing_are_asked_for_again_soon_and_then_less_often(rig):
    stub = await rig.stub("sglang", routes={"/server_info": reply("busy", 500)})
    await rig.router(stub.url, probe_interval="0.01", ready=False)
    await eventually(lambda: len(stub.calls_to("/server_info")) >= 6)
    calls = "".join({"/server_info": " ", "/health": "h"}.get(call.path, "") for call in stub.calls)
    assert [len(checks) for checks in calls.split()][:5] == [1, 2, 4, 8, 10]
