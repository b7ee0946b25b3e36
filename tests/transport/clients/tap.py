"""Runs a stdio server and logs both directions: python tap.py FOLDER COMMAND...

The log is FOLDER/PID, named for the server's process.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress


def copy(source, sink, mark, log):
    with suppress(BrokenPipeError), sink:
        for line in source:
            log.write(mark + line)
            sink.write(line)
            sink.flush()


def main(folder, *command):
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with open(os.path.join(folder, str(server.pid)), "ab", buffering=0) as log:
        inbound = (sys.stdin.buffer, server.stdin, b">", log)
        threading.Thread(target=copy, args=inbound, daemon=True).start()
        copy(server.stdout, sys.stdout.buffer, b"<", log)
        # A normal exit would wait for the thread that reads stdin.
        os._exit(server.wait())


if __name__ == "__main__":
    main(*sys.argv[1:])
