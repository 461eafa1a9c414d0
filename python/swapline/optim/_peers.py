"""Fetches other ranks' shares of the state without their calling anything.

Under DDP it is usual for rank 0 alone to call `state_dict`, so that cannot be a collective. Each
rank has a thread that answers through the job's key-value store.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from swapline.errors import Error
from swapline.optim._ranks import Ranks

IDLE_SECONDS = 0.05
BUSY_SECONDS = 0.0005
PATIENCE_SECONDS = 120
MESSAGES_AHEAD = 3


class Peers:
    """Constructing it is collective. `export` yields this rank's messages, of a few MiB each."""

    def __init__(self, ranks: Ranks, export: Callable[[], Iterator[bytes]]) -> None:
        token = ranks.all_gather(secrets.token_hex(8))[0]
        self._store = dist.PrefixStore(
            f"swapline/{token}", dist.distributed_c10d._get_default_store()
        )
        self._rank = ranks.rank
        self._export = export
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="swapline-peers", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def fetch(self, rank: int) -> Iterator[bytes]:
        request = f"{rank}/{self._store.add(f'{rank}', 1)}"
        for index in itertools.count():
            key = f"{request}/{index}"
            self._wait_until(lambda key=key: self._store.check([key]), f"rank {rank}")
            message = self._store.get(key)
            self._store.delete_key(key)
            kind, body = message[:1], message[1:]
            if kind == b"!":
                raise Error(f"rank {rank} cannot read its state: {body.decode()}")
            if kind == b".":
                return
            yield body

    def _serve(self) -> None:
        served = 0
        while not self._stopped.wait(IDLE_SECONDS):
            try:
                while served < self._store.add(f"{self._rank}", 0):
                    served += 1
                    self._answer(f"{self._rank}/{served}")
            except Error:
                continue  # The rank that asked has lost interest.
            except RuntimeError:
                return  # The job is ending, and its store has gone.

    def _answer(self, request: str) -> None:
        for index, message in enumerate(self._framed_export()):
            earlier = f"{request}/{index - MESSAGES_AHEAD}"
            self._wait_until(lambda key=earlier: not self._store.check([key]), "a rank")
            self._store.set(f"{request}/{index}", message)

    def _framed_export(self) -> Iterator[bytes]:
        try:
            for body in self._export():
                yield b"+" + body
            yield b"."
        except Error as error:
            yield b"!" + str(error).encode(errors="replace")

    def _wait_until(self, condition: Callable[[], bool], whom: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self._stopped.wait(BUSY_SECONDS) or time.monotonic() > deadline:
                raise Error(
                    f"{whom} does not answer; every rank's optimizer must stay open until "
                    "state_dict has returned, so put a barrier after saving",
                    "unavailable",
                )
