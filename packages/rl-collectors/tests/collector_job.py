"""A script that holds a collector and evaluates each line of its input. Takes a folder and a backend."""

import multiprocessing
import os
import signal
import sys
from functools import partial

import torch.distributed as dist
from collector_parts import LOOPBACK, Counting

from rl_collectors import Collector, serve


def join(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    if rank:
        serve()


if __name__ == "__main__":
    folder, backend = sys.argv[1:]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if backend == "distributed":
        multiprocessing.get_context("spawn").Process(target=join, args=(folder, 1)).start()
        join(folder, 0)
    collector = Collector(partial(Counting, folder=folder), None, 6, workers=1, sync=False, backend=backend)
    for line in sys.stdin:
        print("=", eval(line), flush=True)
