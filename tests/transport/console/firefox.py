"""Drives Debian's Firefox through Marionette, with real clicks and keys.

Playwright needs a Firefox build of its own. Marionette is built in: each message is its length, a
colon and JSON, and the commands are WebDriver's.
"""

import json
import os
import socket
import subprocess
from contextlib import contextmanager, suppress

from tests.support import eventually
from tests.transport.console.conftest import zone_far_from_midnight

ENTER, ALT, CONTROL, ESCAPE = "\ue006", "\ue00a", "\ue009", "\ue00c"
_PREFERENCES = {
    # Firefox then picks a port, and writes it into the profile.
    "marionette.port": 0,
    # The tests use addresses, so with no names Firefox can reach none of its own services.
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "app.normandy.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "browser.region.network.url": "",
    "browser.newtabpage.enabled": False,
    "browser.startup.page": 0,
}
_FIND = """
const [selector, text] = arguments;
return [...document.querySelectorAll(selector)].find(
  (node) => node.checkVisibility() && !node.ariaDisabled && node.textContent.includes(text));
"""


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.command("NewSession")

    def command(self, name, **parameters):
        data = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(data), data))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error
        return (result or {}).get("value")

    def evaluate(self, script, *arguments):
        return self.command("ExecuteScript", script=script, args=arguments, sandbox=None)

    def find(self, selector, text=""):
        """Waits until such an element is shown and enabled."""
        (reference,) = eventually(lambda: self.evaluate(_FIND, selector, text)).values()
        return reference

    def click(self, selector, text=""):
        self.command("ElementClick", id=self.find(selector, text))

    def press(self, *chords):
        """The keys of each chord go down together."""
        actions = [
            {"type": kind, "value": key}
            for chord in chords
            for kind, keys in (("keyDown", chord), ("keyUp", chord[::-1]))
            for key in keys
        ]
        self.command("PerformActions", actions=[{"type": "key", "id": "keys", "actions": actions}])

    def _receive(self):
        length = b""
        while (byte := self._stream.read(1)) != b":":
            assert byte, "Firefox has closed the connection"
            length += byte
        return json.loads(self._stream.read(int(length)))


@contextmanager
def firefox(program, profile):
    profile.mkdir()
    lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    argv = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    environment = {**os.environ, "HOME": str(profile), "TZ": zone_far_from_midnight()}

    def port():
        with suppress(FileNotFoundError):
            return (profile / "MarionetteActivePort").read_text()

    with subprocess.Popen(argv, env=environment, stdin=subprocess.DEVNULL) as process:
        try:
            address = ("127.0.0.1", int(eventually(port, 120)))
            with socket.create_connection(address, 120) as link, link.makefile("rwb") as stream:
                yield Firefox(stream)
        finally:
            process.kill()
