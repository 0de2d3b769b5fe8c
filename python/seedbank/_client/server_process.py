"""The real server, as a child that cannot outlive this process."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from seedbank._client import damage
from seedbank._client.job_keys import JobKeys
from seedbank.errors import OUTAGES, UnavailableError

_LOCK_PATIENCE = 3.0
"""Seconds to wait for the directory, which the server of a job just killed may still hold."""
_STORE_HAS_FAILED = 8
_RESTART_PAUSE = 1.0
_CUT_SHORT = "cut-short"
"""Names a file that tells a diff that the last records are missing.

It is empty, so that it fits on a full disk.
"""

_log = logging.getLogger("seedbank.server")


class ServerProcess:
    """Serves a data directory. If the server dies, it is restarted on its port until that works."""

    def __init__(self, folder: Path, host: str, keys: JobKeys | None) -> None:
        self.keys = keys
        self.port = 0
        self._folder = folder
        self._host = host
        self._lock = threading.Lock()
        self._is_stopped = False
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # While it is open, no new folder can get its inode.
        self._handle = os.open(folder, os.O_RDONLY)
        try:
            self._start_first()
        except BaseException:
            os.close(self._handle)
            raise
        threading.Thread(target=self._supervise, name="seedbank server", daemon=True).start()

    def is_serving(self) -> bool:
        """Returns False once the server has been stopped, or its folder has been removed."""
        if self._is_stopped or not self._folder.exists():
            return False
        return os.path.samestat(os.fstat(self._handle), self._folder.stat())

    def stop(self) -> None:
        with self._lock:
            if self._is_stopped:
                return
            self._is_stopped = True
        OUTAGES.pop(self._address, None)
        os.close(self._handle)
        self._process.terminate()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    @property
    def _address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def _start_first(self) -> None:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while failure := self._try_to_start():
            if self._process.wait() != _STORE_HAS_FAILED:
                raise UnavailableError(failure)
            if not damage.set_aside(self._folder):
                if time.monotonic() > deadline:
                    raise UnavailableError(failure)
                time.sleep(0.1)
        (self._folder / _CUT_SHORT).unlink(missing_ok=True)

    def _try_to_start(self) -> str | None:
        """Starts the server. It returns None, or the last error if the server does not come up."""
        flags = [
            f"--data-dir={self._folder}",
            f"--listen={self._host}:{self.port}",
            "--log-format=json",
        ]
        # The folder is a job's output, which gets copied about, and the disk is the job's own.
        flags.append("--disk-reserve=0")
        # The settings of a shared server, or of its clients, are not meant for this one.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SEEDBANK_")}
        # Except this one, which is about the file system.
        if allows_unlocked := os.environ.get("SEEDBANK_ALLOW_UNLOCKED"):
            environment["SEEDBANK_ALLOW_UNLOCKED"] = allows_unlocked
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        with tempfile.TemporaryDirectory() as private:
            if self.keys:
                flags += self.keys.write(Path(private))
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    f"import _seedbank_command as it; it.serve({os.getpid()})",
                    *flags,
                ],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                # Ctrl-C and SIGTERM are for the job, which may want a last checkpoint.
                start_new_session=True,
            )
            return self._read_log()

    def _read_log(self) -> str | None:
        """Reads the log until the server listens. If it ends first, returns its last error."""
        last_words = "it ended without a word"
        for line in self._process.stderr or ():
            _log.debug("%s", line.rstrip())
            entry = json.loads(line) if line.startswith("{") else {"message": line}
            if entry["message"] == "listening":
                self.port = int(entry["address"].rpartition(":")[2])
                return None
            if entry.get("level", "ERROR") == "ERROR":
                last_words = entry["message"].strip()
        return last_words

    def _supervise(self) -> None:
        failure = self._read_log()
        while True:
            # One that was killed starts again at once. One on a full disk has to wait for room.
            if self._process.wait() == _STORE_HAS_FAILED or self._address in OUTAGES:
                self._note_outage(failure)
                time.sleep(_RESTART_PAUSE)
            with self._lock:
                if not self.is_serving():
                    return
                try:
                    failure = self._try_to_start()
                except OSError as cause:
                    failure = str(cause)
            if failure:
                self._note_outage(failure)
            else:
                OUTAGES.pop(self._address, None)
                (self._folder / _CUT_SHORT).unlink(missing_ok=True)
                failure = self._read_log()

    def _note_outage(self, failure: str | None) -> None:
        if not self.is_serving():
            return
        # What the server advises an operator does not hold for a job's own.
        cause = f"the job's server has stopped: {str(failure).partition('; ')[0]}"
        if self._address not in OUTAGES:
            _log.warning("%s. It starts again as soon as it can", cause)
        OUTAGES[self._address] = cause
        with contextlib.suppress(OSError):
            (self._folder / _CUT_SHORT).touch()
