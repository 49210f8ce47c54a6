"""A hub that fails or hangs, played by a server on this machine."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import python
from tiny_models import tiny, transformers

pytestmark = pytest.mark.slow
COMMIT = "0" * 40
# In a process of its own, since the libraries remember the hub's address.
CLIENT = """
import sys, time
from huggingface_hub import constants, get_session
from ffd_lab import evals
from ffd_lab.hf import models

constants.HF_HUB_DOWNLOAD_TIMEOUT = 0.2
time.sleep = lambda _: None  # between the library's attempts
for name in sys.argv[1:]:
    try:
        if name == "longbench":
            evals.longbench(None, tokens=1000)
        print(models.describe(models.load(name)[0])["revision"])
    except ValueError as error:
        print(error)
assert len(get_session().event_hooks["request"]) == 1
"""


@pytest.fixture
def download(tmp_path):
    """Gives what came of each name. A request hangs unless `answer` says it has dealt with it."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not server.answer(self):
                ended.wait()

        do_HEAD = do_GET

        def reply(self, status, **headers):
            self.send_response(status)
            for name, value in ({"Content_Length": 0} | headers).items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            return True

        def log_message(self, *_):
            pass

    def run(answer, *names):
        server.answer = answer
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        return python("-c", CLIENT, *names, HF_HUB_CACHE=str(tmp_path), **hub).stdout.splitlines()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield run
    ended.set()
    server.shutdown()
    server.server_close()


def test_a_silent_hub_is_named_and_a_cached_model_still_loads(download, tmp_path):
    cached = tmp_path / "models--cached--model"
    tiny("llama", vocab_size=384).save_pretrained(cached / "snapshots" / COMMIT)
    transformers.ByT5Tokenizer().save_pretrained(cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    model, data, revision = download(lambda _: False, "some/model", "longbench", "cached/model")
    assert re.search(r"'some/model'.*does not answer \(timed out\)", model)
    assert "data set THUDM/LongBench: the hub does not answer" in data
    assert revision == COMMIT


def test_a_download_that_breaks_off_ends_with_advice(download):
    def answer(request):
        if "hangs/at-once" in request.path:
            return False
        if "is/busy" in request.path:
            return request.reply(503)
        if "/resolve/" not in request.path:
            return request.reply(404)
        request.reply(200, Content_Length=1000, ETag='"abc"', X_Repo_Commit=COMMIT)
        return request.command == "HEAD"

    names = ["hangs/at-once", "hangs/in-a-file", "is/busy"]
    for name, message in zip(names, download(answer, *names), strict=True):
        assert re.search(rf"cannot load the model '{name}'.*Check the name", message)
