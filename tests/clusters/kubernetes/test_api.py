"""The client's failures, from a server on loopback that gives the answers that it is told to."""

import http.server
import json
import ssl
import threading
import time

import pytest
import yaml

from nodestage.clusters.kubernetes.api import Api, Conflict, Forbidden
from nodestage.clusters.kubernetes.exec_pipe import ExecPipe
from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.timing import Timing
from nodestage.system.parallel import in_parallel
from support import wait_for
from support.lab import call

ANONYMOUS = 'pods is forbidden: User "system:anonymous" cannot list resource "pods"'
QUOTA = 'Operation cannot be fulfilled on resourcequotas "gpus": the object has been modified'
TAKEN = 409, {"message": 'pods "one" already exists', "reason": "AlreadyExists"}
POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one", "labels": {"run": "ours"}}}
NO_PODS = 200, {"apiVersion": "v1", "items": []}


class Answering(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append((self.command, self.path, time.monotonic()))
        status, body = self.server.answer(self.headers.get("Authorization"))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Server(http.server.HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Answering)
        self.asked, self.file = [], folder / "kubeconfig"

    def api(self, answer, tls=None, user=None, context=None):
        """`answer` is given each request's credential."""
        self.answer = answer
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        contexts = {name: {"cluster": "test", "user": "me", "namespace": name} for name in "ab"}
        config = {
            "clusters": [{"name": "test", "cluster": {"server": url}}],
            "users": [{"name": "me", "user": user or {}}],
            "contexts": [{"name": name, "context": each} for name, each in contexts.items()],
            **({} if context else {"current-context": "a"}),
        }
        self.file.write_text(yaml.safe_dump(config))
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return Api(context, None, Timing(heartbeat_s=0.3, api_call_s=1))


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Server(tmp_path) as server:
        monkeypatch.setenv("KUBECONFIG", str(server.file))
        yield server
        server.shutdown()


@pytest.fixture
def refusing(server):
    """Makes an `Api` whose server answers every request with this status and body."""
    return lambda status, body=b"", tls=None: server.api(lambda _: (status, body), tls)


def in_turn(*answers):
    left = list(answers)
    return lambda _: left.pop(0)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (403, b"not you", Forbidden),
        (403, ANONYMOUS.encode(), TransientError),
        (502, b"a proxy got status 403", TransientError),
    ],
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


def test_a_named_context_needs_no_current_one(server):
    assert server.api(in_turn(NO_PODS), context="b").find("Pod") == []
    assert "/namespaces/b/" in server.asked[0][1]


@pytest.mark.parametrize(
    ("refusal", "pause_s"),
    [((409, {"message": QUOTA}), 0.2), ((429, b"Too many requests"), 1), ((503, b""), 0.2)],
)
def test_an_object_that_is_refused_for_now_is_sent_again(server, refusal, pause_s):
    server.api(in_turn(refusal, (201, POD))).create(POD)
    (_, _, first), (method, _, second) = server.asked
    assert method == "POST" and second - first >= pause_s


def test_a_quota_that_stays_in_conflict_is_named(server):
    with pytest.raises(TransientError, match="resourcequotas"):
        server.api(lambda _: (409, {"message": QUOTA})).create(POD)
    assert len(server.asked) < 7


def test_a_name_is_taken_unless_by_our_own_try_whose_answer_was_lost(server):
    def holder(run):
        return 200, {"apiVersion": "v1", "items": [{"metadata": {"labels": {"run": run}}}]}

    api = server.api(in_turn((504, b""), TAKEN, holder("ours"), TAKEN, holder("a rival's")))
    api.create(POD)
    with pytest.raises(Conflict):
        api.create(POD)


class Plugin:
    """A login plugin, which fails while there is no token."""

    def __init__(self, folder):
        self.token, self._runs = folder / "token", folder / "runs"
        version = "client.authentication.k8s.io/v1"
        answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "%s"}}
        script = f"""echo >>"$0"; [ -e "$1" ] || {{ echo the SSO session has expired >&2; exit 1; }}
            printf '{json.dumps(answer)}' "$(cat "$1")" """
        arguments = ["-c", script, str(self._runs), str(self.token)]
        self.user = {"exec": {"apiVersion": version, "command": "sh", "args": arguments}}

    @property
    def runs(self):
        return self._runs.read_text().count("\n")

    def answer(self, credential):
        if not credential:
            return 403, {"message": ANONYMOUS}
        is_valid = self.token.exists() and credential == f"Bearer {self.token.read_text()}"
        return NO_PODS if is_valid else (401, {"message": "Unauthorized"})


def failure_of(api):
    try:
        api.find("Pod", patient=False)
    except NodestageError as error:
        return error
    return None


def test_a_login_plugin_that_fails_is_named_and_not_the_account_s_rights(server, tmp_path):
    plugin = Plugin(tmp_path)
    error = failure_of(server.api(plugin.answer, user=plugin.user))
    assert type(error) is NodestageError
    assert "the SSO session has expired" in str(error) and "rbac" not in str(error)


def test_a_login_that_lapses_is_tried_again_rarely_and_in_the_same_context(server, tmp_path):
    (plugin := Plugin(tmp_path)).token.write_text("first")
    apis = [server.api(plugin.answer, user=plugin.user)]
    apis += [Api(None, None, Timing()) for _ in range(3)]
    assert in_parallel(failure_of, apis) == [None] * 4 and plugin.runs == 1
    plugin.token.unlink()
    text = server.file.read_text()
    server.file.write_text(text.replace("current-context: a", "current-context: b"))
    began = time.monotonic()
    assert {type(error) for error in in_parallel(failure_of, apis * 5)} == {TransientError}
    assert plugin.runs <= 2 + (time.monotonic() - began) / 0.3
    plugin.token.write_text("second")
    wait_for(lambda: failure_of(apis[-1]) is None)
    assert all("/namespaces/a/" in path for _, path, _ in server.asked)
