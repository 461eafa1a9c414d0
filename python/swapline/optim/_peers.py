"""Fetches other ranks' shares of the state without their calling anything.

Under DDP it is usual for rank 0 alone to call `state_dict`, so that cannot be a collective. Each
rank has a thread that answers through the job's key-value store.
"""

import contextlib
import itertools
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator

from torch._C._distributed_c10d import PrefixStore
from torch.distributed.distributed_c10d import _get_default_store

from swapline.errors import Error
from swapline.optim._ranks import Ranks

IDLE_SECONDS = 0.05
BUSY_SECONDS = 0.0005
PATIENCE_SECONDS = 120
MESSAGES_AHEAD = 3


class Peers:
    """Constructing it is collective. `export` yields this rank's messages, of a few MiB each.

    A rank that finishes first goes on answering until the others have finished too, since one of
    them may be about to save. Then it calls `close`.
    """

    def __init__(
        self, ranks: Ranks, export: Callable[[], Iterator[bytes]], close: Callable[[], None]
    ) -> None:
        token = ranks.all_gather(secrets.token_hex(8))[0]
        self._store = PrefixStore(f"swapline/{token}", _get_default_store())
        self._ranks = ranks
        self._export = export
        self._close = close
        self._served = 0
        self._finished = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="swapline-peers")
        self._thread.start()

    def finish(self) -> None:
        self._finished = True
        if not self._thread.is_alive():  # At exit, Python has joined it already.
            self._close()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def fetch(self, rank: int) -> Iterator[bytes]:
        request = f"{rank}/{self._store.add(f'{rank}', 1)}"
        for index in itertools.count():
            key = f"{request}/{index}"
            self._wait_until(key, exists=True, whom=f"rank {rank}")
            message = self._store.get(key)
            self._store.delete_key(key)
            kind, body = message[:1], message[1:]
            if kind == b"!":
                raise Error(f"rank {rank} cannot read its state: {body.decode()}")
            if kind == b".":
                return
            yield body

    def _run(self) -> None:
        # The store goes when the job ends, and then nobody is left to ask.
        with contextlib.suppress(RuntimeError):
            while (
                not (self._finished or self._stopped.is_set())
                and threading.main_thread().is_alive()
            ):
                self._serve()
            self._store.add("finished", 1)
            deadline = time.monotonic() + PATIENCE_SECONDS
            has_crashed = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
            while not (has_crashed or self._stopped.is_set()) and time.monotonic() < deadline:
                if self._store.add("finished", 0) == self._ranks.count:
                    break
                self._serve()
        if self._finished:
            self._close()

    def _serve(self) -> None:
        if self._served < self._store.add(f"{self._ranks.rank}", 0):
            self._served += 1
            with contextlib.suppress(Error):  # The rank that asked has lost interest.
                self._answer(f"{self._ranks.rank}/{self._served}")
        else:
            self._stopped.wait(IDLE_SECONDS)

    def _answer(self, request: str) -> None:
        for index, message in enumerate(self._framed_export()):
            self._wait_until(f"{request}/{index - MESSAGES_AHEAD}", exists=False, whom="a rank")
            self._store.set(f"{request}/{index}", message)  # type: ignore[arg-type]

    def _framed_export(self) -> Iterator[bytes]:
        try:
            for body in self._export():
                yield b"+" + body
            yield b"."
        except Error as error:
            yield b"!" + str(error).encode(errors="replace")

    def _wait_until(self, key: str, exists: bool, whom: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._store.check([key]) != exists:
            if self._stopped.wait(BUSY_SECONDS) or time.monotonic() > deadline:
                raise Error(
                    f"{whom} does not answer; do not close its optimizer during state_dict",
                    "unavailable",
                )
