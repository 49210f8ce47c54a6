"""A hub that fails or hangs, played by a server on this machine."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tiny_models import tiny, transformers

from ffd_lab import evals
from ffd_lab.hf import models

huggingface_hub = pytest.importorskip("huggingface_hub")
COMMIT = "0" * 40


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Its `answer(request)` returns whether it has dealt with the request. If not, that hangs."""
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

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.answer = lambda _: False
    address = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's attempts
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    ended.set()
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def test_a_silent_hub_is_named_and_a_cached_model_still_loads(hub, tmp_path):
    with pytest.raises(ValueError, match=r"'some/model'.*does not answer \(timed out\)"):
        models.load("some/model")
    with pytest.raises(ValueError, match=r"data set THUDM/LongBench: the hub does not answer"):
        evals.longbench(None, tokens=1000)
    cached = tmp_path / "models--some--model"
    tiny("llama", vocab_size=384).save_pretrained(cached / "snapshots" / COMMIT)
    transformers.ByT5Tokenizer().save_pretrained(cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    assert models.describe(models.load("some/model")[0])["revision"] == COMMIT


def hangs_after_its_front_page(request):
    return request.path == "/" and request.reply(200)


def hangs_in_a_file(request):
    if "/resolve/" not in request.path:
        return request.reply(404)
    request.reply(200, Content_Length=1000, ETag='"abc"', X_Repo_Commit=COMMIT)
    return request.command == "HEAD"


@pytest.mark.parametrize(
    "answer", [hangs_after_its_front_page, hangs_in_a_file, lambda request: request.reply(503)]
)
def test_a_download_that_breaks_off_ends_with_advice(hub, answer):
    hub.answer = answer
    with pytest.raises(ValueError, match=r"cannot load the model 'some/model'.*Check the name"):
        models.load("some/model")
    assert len(huggingface_hub.get_session().event_hooks["request"]) == 1
