"""Losing a device."""

import numpy as np
import pytest

import aiocl
from tests.support import SOURCE, ints, two_devices

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]


async def test_a_lost_device_fails_its_ops_and_the_other_goes_on(faults, gates):
    rt = await aiocl.Runtime(two_devices()).open()
    a, b = rt.devices
    program = await rt.build(SOURCE)
    only_there, also_here = rt.empty(8, "int32"), rt.empty(8, "int32")
    a.write(only_there, ints(8))
    a.write(also_here, ints(8))
    b.prefetch(also_here)
    await rt.finish()
    held = a.fill(rt.empty(8, "int32"), 1, wait_for=gates.new())
    faults.lose(a)
    x = rt.zeros(8, "int32")
    doomed = [program.add(a, (8,), None, x, 1) for _ in range(100)]
    doomed += [x.read(), held]
    gates.open()
    await aiocl.gather(*doomed[:1], return_exceptions=True)
    doomed += [only_there.read(), b.prefetch(only_there), a.write(x, ints(8)), a.fill(x, 1)]
    for op in doomed:
        with pytest.raises(aiocl.DeviceLostError) as caught:
            await op
        assert caught.value.device is a
    assert (a.lost, b.lost, also_here.locations, only_there.locations) == (True, False, (b,), ())
    later = await rt.build(SOURCE, defines={"LATER": 1})
    later.add(b, (8,), None, also_here, 1)
    b.copy(only_there, also_here)
    assert np.array_equal(await only_there.read(), ints(8, 1))
    await rt.aclose()


async def test_a_kernel_built_after_the_loss_fails_through_its_op(rt, faults):
    a = rt.devices[0]
    faults.lose(a)
    with pytest.raises(aiocl.DeviceLostError):
        await a.fill(rt.empty(8, "int32"), 1)
    program = await rt.build(SOURCE)
    with pytest.raises(aiocl.DeviceLostError):
        await program.add(a, (8,), None, None, 1)
