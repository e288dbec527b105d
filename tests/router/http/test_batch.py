import asyncio

from kvrouter.router.http.batch import Batch


async def test_jobs_that_jobs_add_run_after_all_the_first_ones_and_before_other_callbacks():
    batch, order = Batch(), []

    def relay(name):
        order.append(f"relay {name}")
        batch.add(lambda: order.append(f"write {name}"))

    batch.add(lambda: relay("a"))
    asyncio.get_running_loop().call_soon(order.append, "other")
    batch.add(lambda: relay("b"))
    assert not order
    await asyncio.sleep(0)
    assert order == ["relay a", "relay b", "write a", "write b", "other"]


async def test_a_job_that_raises_is_reported_and_holds_up_no_other():
    batch, done, errors = Batch(), asyncio.Event(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context["exception"]))
    batch.add(lambda: 1 / 0)
    batch.add(done.set)
    await done.wait()
    assert [type(each) for each in errors] == [ZeroDivisionError]
