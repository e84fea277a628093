"""An AWS profile whose keys last a few seconds, after which MinIO really refuses them.

MinIO's own temporary keys last a quarter of an hour at least, so these are removed on time.
"""

import datetime
import json
import os
import secrets
import subprocess
import threading
import time

from support.web import Web


def mc(s3, folder, *arguments):
    host = s3.endpoint.replace("://", f"://{s3.KEY}:{s3.SECRET}@")
    command = ["mc", "--config-dir", folder / "mc", *arguments]
    subprocess.run(command, env=os.environ | {"MC_HOST_s3": host}, check=True, capture_output=True)


class LapsingKeys:
    def __init__(self, s3, folder, life_s):
        self.secrets, self.lapsed = [], []
        self._s3, self._folder, self._life_s = s3, folder, life_s
        self._timers, self._web, self._closed = [], Web(), threading.Event()
        self._web.answer = self._issue
        name, config = f"lapsing-{secrets.token_hex(4)}", folder / "aws-config"
        ask = f"sh -c 'curl -sf --noproxy \"*\" {self._web.url}/$PPID'"
        config.write_text(f"[profile {name}]\ncredential_process = {ask}\n")
        self.env = {
            "AWS_CONFIG_FILE": str(config),
            "AWS_PROFILE": name,
            "AWS_ENDPOINT_URL": s3.endpoint,
        }

    def _issue(self, request):
        if int(request.path[1:]) != os.getpid():  # only the flow's machine has the login
            return 403, {}, b""
        key, secret = secrets.token_hex(8), secrets.token_hex(16)
        self._account("add", "s3", self._s3.KEY, "--access-key", key, "--secret-key", secret)
        self.secrets.append(secret)
        self._timers.append(timer := threading.Timer(self._life_s, self._lapse, [key]))
        timer.start()
        until = datetime.datetime.fromtimestamp(time.time() + self._life_s, datetime.timezone.utc)
        fields = {"AccessKeyId": key, "SecretAccessKey": secret, "Expiration": until.isoformat()}
        return 200, {}, json.dumps({"Version": 1, **fields}).encode()

    def _lapse(self, key):
        if not self._closed.is_set():  # one may have been under way as the test ended
            self._account("rm", "s3", key)
            self.lapsed.append(key)

    def _account(self, *arguments):
        mc(self._s3, self._folder, "admin", "user", "svcacct", *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._web.close()
        for timer in self._timers:
            timer.cancel()
            timer.join()
