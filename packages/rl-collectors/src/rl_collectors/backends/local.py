"""The one worker that runs in the caller's own process."""

from collections.abc import Collection

from ..protocol import Reply, Request, Weights
from ..worker import Server


class LocalBackend:
    """Does the work inside `send`. Nothing is encoded, and exceptions reach the caller as they are."""

    def __init__(self) -> None:
        self.server = Server()
        self.replies: list[Reply] = []

    def start(self, worker: int) -> None:
        """There is nothing to launch."""

    def send(self, worker: int, request: Request, weights: Weights | None) -> None:
        self.replies = [self.server.handle(request, weights)]

    def ready(self, workers: Collection[int], timeout: float) -> list[int]:
        return list(workers)

    def receive(self, worker: int) -> Reply:
        return self.replies.pop()

    def close(self) -> None:
        self.server.close()
