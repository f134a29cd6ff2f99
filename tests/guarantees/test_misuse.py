"""Misuse raises at the call and enqueues nothing; a driver's refusal comes through the Op."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.support import ints, two_devices

pytestmark = pytest.mark.anyio


async def test_misuse_names_the_argument_and_changes_nothing(rt, program):
    a, b = rt.devices
    x, gone, floats = rt.empty(8, "int32"), rt.zeros(8, "int32"), rt.zeros(8, "float32")
    gone.release()
    await a.write(x, ints(8))
    frozen = ints(8)
    frozen.flags.writeable = False
    async with aiocl.Runtime(two_devices()[:1]) as other:
        alien = other.zeros(8, "int32")
        alien_op, alien_device = alien.read(), other.devices[0]
        cases = [
            (TypeError, r"takes 2 .*\(x, k\).*got 1", lambda: program.add(b, (8,), None, x)),
            (TypeError, "got 3", lambda: program.add(b, (8,), None, x, 1, 2)),
            (TypeError, r"\(k\).*Pass an int", lambda: program.add(b, (8,), None, x, 1.5)),
            (ValueError, r"\(k\).*not fit", lambda: program.add(b, (8,), None, x, 2**31)),
            (TypeError, r"\(x\).*rt.array", lambda: program.add(b, (8,), None, ints(8), 1)),
            (TypeError, r"\(y\).*float32.*int32", lambda: program.assign(b, 8, None, x, floats)),
            (ValueError, r"\(y\).*released", lambda: program.assign(b, 8, None, x, gone)),
            (ValueError, r"\(y\).*another runtime", lambda: program.assign(b, 8, None, x, alien)),
            (TypeError, "first argument.*device", lambda: program.add((8,), None, x, 1)),
            (ValueError, "another runtime", lambda: program.add(alien_device, 8, None, x, 1)),
            (TypeError, "global_size", lambda: program.add(b, 8.0, None, x, 1)),
            (TypeError, "global_size", lambda: program.add(b, None, None, x, 1)),
            (ValueError, "global_size", lambda: program.add(b, (-1,), None, x, 1)),
            (ValueError, "global_size", lambda: program.add(b, (1, 1, 1, 8), None, x, 1)),
            (ValueError, "local_size", lambda: program.add(b, (8,), (2, 2), x, 1)),
            (ValueError, "local_size", lambda: program.add(b, (8,), (0,), x, 1)),
            (ValueError, "offset", lambda: program.add(b, 4, None, x, 1, global_offset=(1, 1))),
            (TypeError, "wait_for", lambda: program.add(b, (8,), None, x, 1, wait_for=[x])),
            (ValueError, "wait_for.*another runtime", lambda: b.fill(x, 1, wait_for=alien_op)),
            (ValueError, r"array.*\(9,\).*\(8,\)", lambda: b.write(x, ints(9))),
            (TypeError, "array.*float64.*astype", lambda: b.write(x, np.zeros(8))),
            (TypeError, "array holds float64", lambda: b.write(x, [0.5] * 8)),
            (ValueError, "does not fit int32", lambda: b.write(x, [2**31] * 8)),
            (TypeError, "buffer must be a Buffer", lambda: b.write(ints(8), x)),
            (ValueError, "released", lambda: b.write(gone, ints(8))),
            (TypeError, "value", lambda: b.fill(x, 1.5)),
            (TypeError, "value", lambda: b.fill(x, [1, 2])),
            (ValueError, "value", lambda: b.fill(x, 2**31)),
            (ValueError, "dst.*shape", lambda: b.copy(x, rt.zeros(4, "int32"))),
            (TypeError, "dst.*float32", lambda: b.copy(x, floats)),
            (ValueError, "src.*another runtime", lambda: b.copy(x, alien)),
            (ValueError, "released", lambda: b.prefetch(gone)),
            (ValueError, "released", gone.read),
            (ValueError, "nothing has been written", rt.empty(8, "int32").read),
            (ValueError, "out.*read-only", lambda: x.read(out=frozen)),
            (ValueError, "out.*shape", lambda: x.read(out=ints(4))),
            (TypeError, "out.*float32", lambda: x.read(out=np.zeros(8, "float32"))),
            (TypeError, "Buffer", lambda: aiocl.In(ints(8))),
        ]
        before = rt.stats()
        for kind, message, misuse in cases:
            with pytest.raises(kind, match=message):
                misuse()
            assert rt.stats() == before, message
            assert x.locations == (a,), message
    assert_array_equal(await x.read(), ints(8))


async def test_a_kernel_that_has_run_many_times_checks_as_strictly(rt, program):
    a, size = rt.devices[0], (8,)
    x, gone, floats = rt.zeros(8, "int32"), rt.zeros(8, "int32"), rt.zeros(8, "float32")
    await aiocl.gather(*map(a.prefetch, (x, gone, floats)))
    for _ in range(20):
        await program.add(a, size, None, x, 1)
    gone.release()
    for args in [(x,), (x, 1, 1), (x, 1.0), (x, 2**31), (x, "1"), (x, x), (gone, 1), (floats, 1)]:
        with pytest.raises((TypeError, ValueError), match="add"):
            program.add(a, size, None, *args)
    assert (await x.read() == 20).all()


async def test_a_refusal_comes_through_the_op_even_on_an_idle_device(
    like_a_gpu, rt, program, faults
):
    a = rt.devices[0]
    enqueues = {
        "launch": lambda x: program.add(a, (8,), None, x, 1),
        "fill": lambda x: a.fill(x, 1),
        "write": lambda x: a.write(x, ints(8)),
        "read": lambda x: x.read(),
        "copy": lambda x: a.copy(rt.empty(8, "int32"), x),
    }
    for call, enqueue in enqueues.items():
        x = rt.empty(8, "int32")
        await a.fill(x, 0)
        await enqueue(x)
        refusing = {call}  # A real refusal is the same at a second try.
        faults.refuse(call, -5, times=-1, when=lambda *_, refusing=refusing: refusing)
        op = enqueue(x)
        with pytest.raises(aiocl.DeviceError, match="OUT_OF_RESOURCES"):
            await op
        refusing.clear()


async def test_a_local_size_that_the_real_driver_refuses_comes_through_the_op(rt, program):
    for device in rt.devices:
        n = 2 * program.add.work_group_size(device)
        op = program.add(device, (n * 64,), (n * 64,), rt.zeros(n * 64, "int32"), 1)
        with pytest.raises(aiocl.DeviceError, match="local size") as caught:
            await op
        assert caught.value.device is device


async def test_a_size_is_checked_even_if_it_equals_the_last_one(rt, program):
    a, x = rt.devices[0], rt.zeros(4, "int32")
    await program.add(a, (4,), (1,), x, 1)
    for sizes in [((4.0,), (1,)), ((4,), (1.0,))]:
        with pytest.raises(TypeError, match="_size"):
            program.add(a, *sizes, x, 1)


async def test_data_on_a_device_is_neither_true_nor_false(rt):
    for data in rt.zeros(1, "int32"), rt.zeros(0, "int32"), rt.empty_image((2, 2), "float32"):
        with pytest.raises(TypeError, match=r"neither true nor false.*\.read\(\)"):
            bool(data)
