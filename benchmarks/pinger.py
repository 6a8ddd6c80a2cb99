"""python pinger.py URL: asks for /healthz 100 times a second, and prints when it asked and how long the answer took.

It is its own process, so that the busy load generator adds nothing to the times.
"""

import http.client
import sys
import time

if __name__ == "__main__":
    connection = http.client.HTTPConnection(sys.argv[1].removeprefix("http://"))
    while True:
        started = time.monotonic()
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        response.read()
        if response.status != 200:
            sys.exit(f"/healthz gave {response.status}")
        print(started, time.monotonic() - started, flush=True)
        time.sleep(0.01)
