"""Two ways to get weights to engines in other processes: through files, and by collective broadcast."""

import json
import os
import socket
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from .engine import Weights

FORMAT = 1
_HEADER_BYTES = 1024


def save_weights(weights: Weights, folder: str | os.PathLike, *, file_bytes: int = 2**28) -> None:
    """Writes `weights` into `folder` as transformers does, holding about `file_bytes` of them at a time."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    waiting: dict[str, Tensor] = {}
    total = written = 0

    def write(name: str) -> None:
        save_file(waiting, Path(folder, name), {"format": "pt"})
        files.update(dict.fromkeys(waiting, name))
        waiting.clear()

    for name, weight in weights:
        if waiting and total - written + weight.nbytes > file_bytes:
            write(f"model-{len(files):05}.safetensors")
            written = total
        waiting[name], total = weight.to("cpu", copy=True).contiguous(), total + weight.nbytes
    if not files:
        write("model.safetensors")
        return
    write(f"model-{len(files):05}.safetensors")
    index = {"metadata": {"total_size": total}, "weight_map": files}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))


def save_adapter(config: Mapping[str, Any], weights: Weights, folder: str) -> None:
    Path(folder, "adapter_config.json").write_text(json.dumps(config, default=sorted))
    tensors = {name: weight.cpu().contiguous() for name, weight in weights}
    save_file(tensors, Path(folder, "adapter_model.safetensors"))


class WeightFiles:
    """Two files in `folder`, written in turn, so that readers have a whole one while the other is written."""

    def __init__(self, folder: str | os.PathLike) -> None:
        self._folder = Path(folder).absolute()
        self._latest = self._folder / "latest.json"

    @property
    def version(self) -> int:
        """How often weights were sent. A reader can poll it."""
        if not self._latest.exists():
            return 0
        latest = json.loads(self._latest.read_text())
        if latest["format"] != FORMAT:
            raise ValueError(f"{self._latest} has format {latest['format']}; this release reads {FORMAT}.")
        return latest["version"]

    def send(self, weights: Weights) -> None:
        """Writes names and tensors, as `merged_weights` gives them, as the next version."""
        version, partial = self.version + 1, self._folder / "partial"
        self._folder.mkdir(parents=True, exist_ok=True)
        save_file({name: weight.cpu().contiguous() for name, weight in weights}, partial)
        # Renamed, not overwritten: a reader that is two versions behind keeps the file that it opened.
        partial.replace(self._slot(version))
        partial.write_text(json.dumps({"format": FORMAT, "version": version}))
        partial.replace(self._latest)

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """The weights sent last."""
        if not (version := self.version):
            raise FileNotFoundError(f"No weights were sent to {self._folder}. Do all machines share it?")
        with safe_open(self._slot(version), "pt") as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name)

    def _slot(self, version: int) -> Path:
        return self._folder / f"weights-{version % 2}.safetensors"


class WeightBroadcast:
    """A process group of its own, in which `rank` 0 sends one tensor at a time to all others.

    Rank 0 listens on `host` and picks the `port`, which the others need. Then each of the `size` ranks calls
    `join`. Any wait ends with an error after `timeout` seconds.
    """

    def __init__(self, host: str, port: int = 0, *, rank: int = 0, size: int, timeout: float = 600) -> None:
        self._rank, self._size, self._timeout = rank, size, timedelta(seconds=timeout)
        listening: dict[str, Any] = {}
        if rank == 0:
            # Given only a port, the store would listen on every interface.
            server = socket.create_server((host, port))
            port = server.getsockname()[1]
            listening = {"is_master": True, "master_listen_fd": server.detach(), "wait_for_workers": False}
        self.port = port
        self._store = dist.TCPStore(host, port, size, timeout=self._timeout, **listening)

    def join(self, own_host: str, device: str = "cpu") -> None:
        """Waits for all ranks. Tensors travel by NCCL between GPUs, a different one each, or else by Gloo."""
        self._device = torch.device(device)
        self._group: Any
        if self._device.type == "cuda":
            nccl: Any = dist.ProcessGroupNCCL
            self._group = nccl(self._store, self._rank, self._size, nccl.Options())
        else:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=own_host)], self._timeout
            self._group = gloo(self._store, self._rank, self._size, options)

    def send(self, weights: Weights) -> None:
        """From rank 0, sends names and tensors as `merged_weights` gives them."""
        for name, weight in weights:
            self._header([name, str(weight.dtype).removeprefix("torch."), weight.shape])
            self._broadcast(weight.to(self._device).contiguous())
        self._header(None)

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """What rank 0 is sending. It waits until all of this was read."""
        while header := self._header(None):
            name, dtype, shape = header
            yield name, self._broadcast(torch.empty(shape, dtype=getattr(torch, dtype), device=self._device))

    def _header(self, fields: list[Any] | None) -> Any:
        text = bytearray(json.dumps(fields).encode().ljust(_HEADER_BYTES))
        header = self._broadcast(torch.frombuffer(text, dtype=torch.uint8).to(self._device))
        return json.loads(bytes(header.tolist()))

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._group.broadcast(tensor, 0).wait()
        return tensor
