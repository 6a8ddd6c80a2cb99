"""python neighbour.py URL CLOCK [KEY]: keeps asking for /healthz, or with a rollout's key for a small turn.

For each it prints when it asked, how long it waited, and how far the service's CPU clock moved meanwhile. A refused
request waits for ever. It is its own process, so that the busy load generator adds nothing to the times.
"""

import http.client
import json
import math
import sys
import time

if __name__ == "__main__":
    url, clock, key = sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:])
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    body = json.dumps({"model": "any", "max_tokens": 8, "messages": [{"role": "user", "content": "Hello"}]}).encode()
    request = ("POST", "/v1/chat/completions", body, {"x-api-key": key}) if key else ("GET", "/healthz")
    while True:
        started, cpu = time.monotonic(), time.clock_gettime(clock)
        connection.request(*request)
        response = connection.getresponse()
        response.read()
        waited = time.monotonic() - started if response.status == 200 else math.inf
        print(started, waited, time.clock_gettime(clock) - cpu, flush=True)
        time.sleep(0.05 if key else 0.01)
