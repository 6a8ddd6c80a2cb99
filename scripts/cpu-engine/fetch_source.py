"""Unpack vLLM's kernels and requirement lists from the source archive that a pylock.toml on stdin names.

usage: fetch_source.py SHA256 FOLDER
"""

import hashlib
import io
import sys
import tarfile
import tomllib
import urllib.request
from pathlib import Path


def main(sha256, folder):
    url = tomllib.load(sys.stdin.buffer)["packages"][0]["sdist"]["url"]
    with urllib.request.urlopen(url, timeout=300) as response:
        data = response.read()
    if hashlib.sha256(data).hexdigest() != sha256:
        sys.exit("vLLM's source archive does not have the expected SHA-256")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for member in archive:
            name = member.name.partition("/")[2]
            if member.isfile() and name.startswith(("csrc/", "requirements/")):
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())


if __name__ == "__main__":
    main(*sys.argv[1:])
