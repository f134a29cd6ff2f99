"""Images and samplers, laid over their buffer's memory and as separate OpenCL images."""

import itertools

import numpy as np
import pyopencl as cl
import pytest

import aiocl
from aiocl._driver.images import ImageLimits
from tests.support import two_devices

pytestmark = pytest.mark.anyio
equal = np.testing.assert_array_equal

SOURCE = """
#define AT2 (int2)(get_global_id(0), get_global_id(1))
#define AT3 (int4)(AT2, get_global_id(2), 0)
#define INDEX ((get_global_id(2) * get_global_size(1) + get_global_id(1)) * get_global_size(0) \\
               + get_global_id(0))
constant sampler_t exact = CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST;

#define LOAD(n, s) kernel void load##n##s(read_only image##n##d_t in, global float4 *out) { \\
    out[INDEX] = convert_float4(read_image##s(in, exact, AT##n)); }
#define STORE(n, s, T) kernel void store##n##s(global const float4 *in, \\
    write_only image##n##d_t out) { write_image##s(out, AT##n, convert_##T##4(in[INDEX])); }
LOAD(2, f) LOAD(2, i) LOAD(2, ui) LOAD(3, f) LOAD(3, i) LOAD(3, ui)
STORE(2, f, float) STORE(2, i, int) STORE(2, ui, uint)
#if defined(cl_khr_3d_image_writes) || defined(__opencl_c_3d_image_writes)
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
STORE(3, f, float) STORE(3, i, int) STORE(3, ui, uint)
#endif

kernel void brighten(read_only image2d_t in, write_only image2d_t out) {
    write_imagef(out, AT2, read_imagef(in, exact, AT2) + 1);
}
kernel void sample(read_only image2d_t in, sampler_t how, float2 at, global float *out) {
    *out = read_imagef(in, how, at).x;
}
"""


@pytest.fixture(params=["as_it_is", "like_a_gpu"])
async def rt(request, anyio_backend):
    devices = two_devices()
    if request.param == "like_a_gpu":
        request.getfixturevalue("like_a_gpu")
        # A whole CPU, twice: PoCL cannot copy images on a sub-device.
        cpus = [d for d in aiocl.find_devices("cpu") if d.platform == devices[-1].platform]
        devices = cpus[:1] * 2 or devices
    if not all(device.image_support for device in devices):
        pytest.skip("a device has no image support")
    async with aiocl.Runtime(devices) as runtime:
        yield runtime


@pytest.fixture
async def program(rt):
    return await rt.build(SOURCE)


def pixels(shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def lacks(device, image):
    return device._state.image_refusal(image._storage.image)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("extent", [(5, 7), (3, 5, 7)], ids=["2d", "3d"])
@pytest.mark.parametrize("channels", [1, 2, 4])
async def test_kernels_read_and_write_each_format(rt, program, extent, channels):
    types = [(name, False) for name in ("f4", "f2", "i1", "i2", "i4", "u1", "u2", "u4")]
    types += [(name, True) for name in ("i1", "i2", "u1", "u2")]
    shape = (*extent, channels) if channels > 1 else extent
    tried = 0
    for device, (dtype, normalized) in itertools.product(rt.devices, types):
        host, form = pixels(shape, dtype), {"channels": channels, "normalized": normalized}
        try:
            image = rt.image(host, **form)
        except ValueError as error:
            assert "lacks the format" in str(error)
            continue
        if lacks(device, image):
            continue
        tried += 1
        suffix = f"{len(extent)}{'f' if normalized else {'u': 'ui'}.get(dtype[0], dtype[0])}"
        launch = device, extent[::-1], (1,) * len(extent)
        seen = rt.empty((*extent, 4), "float32")
        program["load" + suffix](*launch, image, seen)
        expected = host.reshape(*extent, channels) / (np.iinfo(dtype).max if normalized else 1)
        np.testing.assert_allclose((await seen.read())[..., :channels], expected, rtol=1e-4)
        if len(extent) == 2 or "cl_khr_3d_image_writes" in device.cl.extensions:
            copy = rt.empty_image(extent, dtype, **form)
            program["store" + suffix](*launch, seen, copy)
            equal(await copy.read(), host, strict=True)
    if not tried:
        pytest.skip(f"no device has a format with {channels} channels")


async def test_an_image_migrates_and_stays_where_it_is_only_read(rt, program):
    a, b = rt.devices
    host = pixels((6, 9))
    first, second = rt.image(host), rt.empty_image((6, 9), "float32")
    program.brighten(a, (9, 6), (1, 1), first, second)
    program.brighten(b, (9, 6), (1, 1), second, aiocl.Out(first))
    assert (first.locations, second.locations) == ((b,), (a, b))
    program.brighten(a, (9, 6), (1, 1), first, second)
    equal(await second.read(), host + 3)
    assert rt.stats().migrations == 2


@pytest.mark.parametrize("shape", [(6, 9), (700, 500)], ids=["small", "large"])
async def test_a_kernel_sees_every_way_of_changing_an_image(rt, program, shape):
    a, b = rt.devices
    host = pixels(shape)
    image, result = rt.image(host), rt.empty_image(shape, "float32")

    async def seen():
        program.brighten(a, shape[::-1], (1, 1), image, result)
        return await result.read() - 1

    equal(await seen(), host)
    for k, device in enumerate((a, b), 1):
        device.write(image, np.asfortranarray(host + k))
        equal(await seen(), host + k)
        device.fill(image, 5)
        equal(await seen(), np.full(shape, 5))
        device.copy(image, rt.array(host * k))
        equal(await seen(), host * k)
        program.brighten(device, shape[::-1], (1, 1), rt.image(host), image)
        equal(await seen(), host + 1)
    buffer = rt.empty(shape, "float32")
    b.copy(buffer, image)
    equal(await buffer.read(), host + 1)


async def test_pixels_that_a_kernel_does_not_write_are_kept(rt, program):
    host = pixels((6, 9))
    target, expected = rt.image(host), host.copy()
    program.brighten(rt.devices[0], (4, 2), (1, 1), rt.image(host), target)
    expected[:2, :4] += 1
    equal(await target.read(), expected)


async def test_a_new_image_does_not_show_a_released_one(rt, program):
    for k, shape in enumerate([(6, 9), (6, 9), (9, 6)]):
        image, result = rt.image(pixels(shape) + k), rt.empty_image(shape, "float32")
        program.brighten(rt.devices[0], shape[::-1], (1, 1), image, result)
        equal(await result.read(), pixels(shape) + k + 1)
        image.release()
        result.release()


async def test_samplers_filter_and_address_as_asked(rt, program):
    image, out = rt.image(np.array([[10, 20, 30, 40]] * 2, "float32")), rt.empty(1, "float32")
    modes = cl.addressing_mode.CLAMP_TO_EDGE, cl.filter_mode.LINEAR
    for device in rt.devices:
        for sampler, at, expected in [
            (aiocl.Sampler(), (1.9, 0.5), 20),
            (aiocl.Sampler(), (9, 0.5), 40),
            (aiocl.Sampler(addressing="clamp"), (9, 0.5), 0),
            (aiocl.Sampler(filter="linear"), (2, 1), 25),
            (aiocl.Sampler(True, "repeat"), (1.125, 0.25), 10),
            (aiocl.Sampler(True, "mirrored_repeat"), (1.125, 0.25), 40),
            (cl.Sampler(rt.devices[0].context, False, *modes), (1, 1), 15),
        ]:
            program.sample(device, (1,), (1,), image, sampler, at, out)
            assert (await out.read())[0] == pytest.approx(expected, abs=0.1), sampler


async def test_an_empty_image_takes_a_shape_with_or_without_channels(rt):
    for shape, expected in [((5, 4), (5, 4, 4)), ((5, 7, 4), (5, 7, 4)), ((2, 5, 7), (2, 5, 7, 4))]:
        image = rt.empty_image(shape, "uint8", channels=4)
        assert (image.shape, image.channels) == (expected, 4)
    with pytest.raises(ValueError, match="nothing has been written"):
        image.read()


async def test_an_image_that_cannot_exist_is_refused_with_the_reason(rt):
    too_wide = max(device.cl.image2d_max_width for device in rt.devices) + 1
    for shape, dtype, options, kind, reason in [
        ((4, 4, 3), "uint8", {"channels": 3}, ValueError, "Pad RGB"),
        ((4, 4, 3), "uint8", {"channels": 4}, ValueError, "last axis"),
        ((4,), "uint8", {}, ValueError, "height, width"),
        ((0, 4), "uint8", {}, ValueError, "at least 1"),
        ((4, 4), "float64", {}, TypeError, "cannot hold float64"),
        ((4, 4), "float32", {"normalized": True}, TypeError, "normalized"),
        ((1, too_wide), "uint8", {}, ValueError, "largest size"),
    ]:
        with pytest.raises(kind, match=reason):
            rt.image(np.zeros(shape, dtype), **options)


async def test_a_format_that_one_device_lacks_is_refused_on_that_device(rt, program):
    a, b = rt.devices
    limits = b._state._image_limits = ImageLimits(b.context, b.cl)
    limits._formats[2].remove((cl.channel_order.R, cl.channel_type.FLOAT))
    image, result = rt.image(pixels((2, 2))), rt.empty_image((2, 2), "float32")
    with pytest.raises(ValueError, match="lacks the format R FLOAT"):
        program.brighten(b, (2, 2), (1, 1), image, result)
    await program.brighten(a, (2, 2), (1, 1), image, result)


async def test_images_and_buffers_are_not_taken_for_each_other(rt, program):
    device = rt.devices[0]
    flat, deep, out = rt.image(pixels((2, 2))), rt.image(pixels((2, 2, 2))), rt.zeros(16, "f4")
    for args, reason in [
        ((out, out), "Pass an Image"),
        ((deep, out), "3-D"),
        ((flat, flat), "Copy"),
    ]:
        with pytest.raises(TypeError, match=reason):
            program.load2f(device, (2, 2), None, *args)
    with pytest.raises(TypeError, match="Sampler"):
        program.sample(device, (1,), None, flat, 0, (0, 0), out)
    with pytest.raises(TypeError, match="Copy it to a Buffer"):
        device.call(print, flat)
    with pytest.raises(ValueError, match="normalized_coords"):
        aiocl.Sampler(addressing="repeat")


async def test_a_struct_named_like_an_image_is_not_taken_for_one(rt):
    program = await rt.build("""
        typedef struct { float gain; } image_options_t;
        kernel void peek(image_options_t o, global float *out) { *out = o.gain; }
    """)
    out = rt.empty(1, "float32")
    program.peek(rt.devices[0], (1,), (1,), np.float32(3), out)
    assert await out.read() == [3]
