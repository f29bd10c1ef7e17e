"""This process is rank 0 of a gloo job on loopback, whose other ranks serve one collector after another."""

import multiprocessing
from datetime import timedelta

import pytest
import torch.distributed as dist
from collector_parts import LOOPBACK, Counting, arrange
from test_collector_pitfalls import Data, Failures, Lifecycle, Orphans, opened

import rl_collectors
from rl_collectors import Collector, DistributedBackend, WorkerError


def join(path, rank):
    store = dist.FileStore(str(path), 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=timedelta(seconds=200))


def rank_main(rank, pipe):
    """Joins each job that it is told of, and serves in it until it is told of the next."""
    while True:
        command, argument = pipe.recv()
        if command == "join":
            if dist.is_initialized():
                dist.destroy_process_group()
            join(argument, rank)
        elif argument == 2:
            rl_collectors.serve()
        else:
            group = dist.new_group([0, 1])
            if rank == 1:
                rl_collectors.serve(group)
                dist.destroy_process_group(group)


class Job:
    def __init__(self, folders):
        self.folders, self.ranks, self.pipes, self.group = folders, {}, {}, None

    def __call__(self, size):
        if self.group is not None:
            dist.destroy_process_group(self.group)
            self.group = None
        if not all(rank in self.ranks and self.ranks[rank].is_alive() for rank in (1, 2)):
            self.relaunch()
        self.tell("serve", size)
        if size == 2:
            return {"workers": 2, "backend": "distributed"}
        self.group = dist.new_group([0, 1])
        return {"workers": 1, "backend": DistributedBackend(self.group)}

    def relaunch(self):
        context = multiprocessing.get_context("spawn")
        for rank in (1, 2):
            if rank not in self.ranks or not self.ranks[rank].is_alive():
                self.pipes[rank], theirs = context.Pipe()
                self.ranks[rank] = context.Process(target=rank_main, args=(rank, theirs))
                self.ranks[rank].start()
        path = self.folders.mktemp("job") / "store"
        self.tell("join", path)
        if dist.is_initialized():
            dist.destroy_process_group()
        join(path, 0)

    def tell(self, *message):
        for pipe in self.pipes.values():
            pipe.send(message)

    def end(self, *ranks):
        for rank in ranks:
            self.ranks[rank].kill()
            self.ranks[rank].join()


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        job = Job(tmp_path_factory)
        yield job
        job.end(*job.ranks)
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.fixture(params=[("raise", "exit"), ("raise", "hang")], ids="-".join)
def faults(request):
    return request.param


class TestDistributedData(Data):
    pass


class TestDistributedLifecycle(Lifecycle):
    pass


@pytest.mark.heavy
class TestDistributedOrphans(Orphans):
    backend = "distributed"
    hangs = False  # Ending a rank that hangs is the launcher's job.


class TestDistributedFailures(Failures):
    exit_message = "on rank 1"

    def check_ended(self, place, batches, fault):
        """Ranks that return from `serve` serve the next test. Ending the others is the launcher's job."""
        if fault != "raise":
            place.end(1)

    def test_more_workers_than_ranks_are_refused(self, place):
        with pytest.raises(ValueError, match="more workers than the 2 ranks"):
            Collector(Counting, **{**place(2), "workers": 3})

    def test_dead_rank_cannot_be_restarted(self, place, tmp_path):
        with opened(place, None, tmp_path, restarts=1) as collector:
            arrange("exit", tmp_path, 3)
            with pytest.raises(WorkerError, match="only be restarted by the job's launcher"):
                next(collector)
        place.end(2)
