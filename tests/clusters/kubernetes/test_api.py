"""The client's failures, from a server on loopback that only refuses."""

import http.server
import ssl
import threading

import pytest
import yaml

from nodestage.clusters.kubernetes.api import Api, ExecPipe, Forbidden
from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.timing import Timing
from support.lab import call


class Refusal(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def refusing(tmp_path, monkeypatch):
    """Makes an `Api` whose server answers every request with this status and body."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Refusal)

    def start(status, body=b"", tls=None):
        server.status, server.body = status, body
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        config = {
            "clusters": [{"name": "test", "cluster": {"server": url}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return Api(None, None, Timing())

    yield start
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [(403, b"no", Forbidden), (502, b"a proxy got status 403", TransientError)],
)
def test_a_refused_exec_is_told_by_its_status(refusing, status, body, kind):
    pipe = ExecPipe(refusing(status, body), "pod", "agent", ["true"])
    assert pipe.read() == b""
    assert type(pipe.failure()) is kind and body.decode() in str(pipe.failure())


def test_a_certificate_that_is_not_trusted_is_a_permanent_error(refusing, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = ("req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test")
    call("openssl", *request, "-keyout", key, "-out", certificate)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with pytest.raises(NodestageError, match="Log in again") as caught:
        refusing(200, tls=tls).find("Pod")
    assert not isinstance(caught.value, TransientError)


def test_a_server_s_failure_is_transient_whatever_it_says(refusing):
    with pytest.raises(TransientError):
        refusing(500, b'{"message": "a webhook: CERTIFICATE_VERIFY_FAILED"}').find("Pod")
