"""examples/flask_app.py."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest
from scipy import special

import aiocl
from tests.support import ROOT, two_devices

flask_app = pytest.importorskip("examples.flask_app", exc_type=ModuleNotFoundError)


@pytest.fixture
def post():
    with aiocl.Runtime(two_devices()) as rt:
        app = flask_app.create_app(rt)
        yield lambda body: app.test_client().post(
            "/softmax", data=body, content_type="application/json"
        )


def test_views_answer_from_many_threads(post):
    rng = np.random.default_rng(0)
    vectors = [rng.normal(500, 3, n).astype("float32") for n in [1, 3, 1000, 20_000] * 4]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda vector: post(json.dumps(vector.tolist())), vectors))
    for vector, answer in zip(vectors, answers, strict=True):
        np.testing.assert_allclose(answer.json, special.softmax(vector), rtol=1e-4)
    assert post("[]").json == []


def test_bad_bodies_and_slow_devices_get_an_error(post, faults, monkeypatch):
    for body in ["", "{}", '["1"]', "[[1]]", "[true]", "[NaN]", "[1e39]", "[" * 100_000]:
        assert post(body).status_code == 400, body
    assert post("[" + "1," * (1 << 20) + "1]").status_code == 413
    with faults.latch(), monkeypatch.context() as patch:
        patch.setattr(flask_app, "TIMEOUT", 0.01)
        assert post("[1, 2]").json == {"detail": "No answer within 0.01 s."}
    assert post("[1, 1]").json == [0.5, 0.5]


@pytest.mark.skipif(sys.platform == "win32", reason="only a console can send it Ctrl-C")
def test_it_serves_until_ctrl_c():
    command = [sys.executable, ROOT / "examples" / "flask_app.py", "--port", "0"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as server:
        try:
            port = next(m[1] for line in server.stderr if (m := re.search(r"1:(\d+)$", line)))
            client = HTTPConnection("127.0.0.1", int(port))
            client.request("POST", "/softmax", "[7, 7]", {"Content-Type": "application/json"})
            assert json.load(client.getresponse()) == [0.5, 0.5]
            client.close()
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read() and server.wait() == 0
