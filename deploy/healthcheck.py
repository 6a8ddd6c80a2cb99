"""The images' health check. It asks for liveness, since a bridge without its engine still exports."""

import os
import sys
from http.client import HTTPConnection

# Not urllib, which would send this to any proxy that is set for downloading models.
connection = HTTPConnection("127.0.0.1", int(os.environ["TURNBRIDGE_PORT"]))
connection.request("GET", "/healthz")
sys.exit(connection.getresponse().status != 200)
