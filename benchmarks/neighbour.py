"""python neighbour.py URL KEY: takes a small turn 20 times a second, and prints when it asked and how long it waited.

It is its own process, so that the busy load generator adds nothing to the times. A refused turn waits for ever.
"""

import http.client
import json
import math
import sys
import time

if __name__ == "__main__":
    connection = http.client.HTTPConnection(sys.argv[1].removeprefix("http://"))
    body = json.dumps({"model": "any", "max_tokens": 8, "messages": [{"role": "user", "content": "Hello"}]}).encode()
    while True:
        started = time.monotonic()
        connection.request("POST", "/v1/chat/completions", body, {"x-api-key": sys.argv[2]})
        response = connection.getresponse()
        response.read()
        print(started, time.monotonic() - started if response.status == 200 else math.inf, flush=True)
        time.sleep(0.05)
