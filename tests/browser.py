"""Opens a page in headless Chromium, over the DevTools pipe, and reports what happened."""

import json
import os
import select
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

# The browser resolves no name and runs no service of its own, so nothing leaves the machine.
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]
SURVEY = """(async () => {
  const marks = () => [...document.querySelectorAll(".chart")].map(
    box => box.querySelectorAll("svg .role-mark > *").length);
  for (let tries = 0; tries < 100 && marks().includes(0); tries++)
    await new Promise(done => setTimeout(done, 30));
  return { marks: marks(), text: document.body.innerText };
})()"""


@dataclass
class Visit:
    errors: list[str]
    requests: list[str]
    marks: list[int]
    text: str


class DevTools:
    def __init__(self, process):
        self.process = process
        self.unread = b""
        self.messages = []
        self.session = {}

    def call(self, method, **params):
        number = len(self.messages) + 1
        command = {"id": number, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        self.process.stdin.flush()
        return self.first(lambda message: message.get("id") == number)["result"]

    def first(self, wanted):
        while not (found := next(filter(wanted, self.messages), None)):
            assert select.select([self.process.stdout], [], [], 90)[0], "Chromium is silent"
            chunk = os.read(self.process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has exited"
            *whole, self.unread = (self.unread + chunk).split(b"\0")
            self.messages += map(json.loads, whole)
        return found

    def events(self, method):
        return [message["params"] for message in self.messages if message.get("method") == method]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("Chromium is not installed (apt-get install chromium)")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # Chromium takes commands on descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh"]
        command = [*shell, program, *FLAGS, f"--user-data-dir={profile}", "about:blank"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield DevTools(process)
            finally:
                process.terminate()


def visit(path):
    return visit_url(path.as_uri(), SURVEY)


def visit_url(page, survey):
    """Opens a page. `survey` is a script that waits for it, and returns its `marks` and `text`."""
    with chromium() as tools:
        target = tools.call("Target.createTarget", url="about:blank")
        tools.session = tools.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            tools.call(f"{domain}.enable")
        loader = tools.call("Page.navigate", url=page)["loaderId"]
        tools.call("Page.setLifecycleEventsEnabled", enabled=True)
        loaded = {"loaderId": loader, "name": "load"}.items()
        tools.first(lambda message: loaded <= message.get("params", {}).items())
        found = tools.call(
            "Runtime.evaluate", expression=survey, awaitPromise=True, returnByValue=True
        )
    errors = tools.events("Runtime.exceptionThrown")
    errors += [call for call in tools.events("Runtime.consoleAPICalled") if call["type"] == "error"]
    errors += [log for log in tools.events("Log.entryAdded") if log["entry"]["level"] == "error"]
    urls = [event["request"]["url"] for event in tools.events("Network.requestWillBeSent")]
    requests = [url for url in urls if url != page and not url.startswith("data:")]
    return Visit(list(map(str, errors)), requests, **found["result"]["value"])


def assert_works_offline(path):
    """Checks that a page draws all its charts with no error and no request. Returns the visit."""
    seen = visit(path)
    assert seen.errors == [], seen.errors
    assert seen.requests == [], seen.requests
    assert seen.marks and all(seen.marks), f"marks drawn per chart: {seen.marks}"
    return seen
