"""`python lead.py PORT STEPS COMMAND...` runs a host beside the scripted model, and reports."""

import json
import socket
import subprocess
import sys

from model import ScriptedModel

port, steps, *command = sys.argv[1:]
assert [name for _, name in socket.if_nameindex()] == ["lo"], "a host must have only loopback"
model = ScriptedModel(int(port), json.loads(steps))
code = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode
print(json.dumps({"code": code, "tools": model.tools, "results": model.results}))
