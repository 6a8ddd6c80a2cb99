"""A small tmpfs in a mount namespace of its own. It needs no privileges, and vanishes with its holder."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path


class SmallDisk:
    def __init__(self, pid, folder):
        self.command = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials", "--wd"]
        self.command += [sys.executable, "-m", "turnbridge"]
        self.view = Path(f"/proc/{pid}/root{folder}")  # how the disk is reached from outside the namespace

    def fill(self, leave=0):
        with (self.view / "filler").open("ab", buffering=0) as filler:
            with suppress(OSError):
                while filler.write(bytes(2**20)):
                    pass
            filler.truncate(max(filler.tell() - leave, 0))

    def empty(self):
        (self.view / "filler").unlink()


@contextmanager
def small_disk(folder, size):
    folder.mkdir()
    script = 'mount -t tmpfs -o size="$1" tmpfs "$0" && echo ready && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder, str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n", "this test needs Linux with user namespaces"
        yield SmallDisk(holder.pid, folder)


def stored_files(data_dir):
    """The files of a data folder, but for the index and the lock."""
    return sorted(str(path.relative_to(data_dir)) for path in data_dir.glob("*/**/*") if path.is_file())
