"""The logging services. Each opens a run, or goes on with the one called `id`, and takes rows."""

import contextvars
import json
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..runs.migrations import stamped

PROJECT, TABLE = "rl", "completions"
_MLFLOW_STORE = "mlflow.json"


@dataclass(frozen=True)
class Run:
    path: Path
    steps: int
    """Where this stretch of training starts."""
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return self.path.resolve().name


class Service(Protocol):
    id: str
    """What the service knows the run by."""

    def __init__(self, run: Run, id: str | None, options: dict[str, Any]) -> None: ...

    def log(self, row: Mapping[str, float], step: int) -> None: ...

    def log_table(self, columns: list[str], rows: list[list[Any]], step: int) -> None:
        """The completions of a step, whose cells are text or numbers. Text must show as it is."""

    def close(self, failed: bool) -> None: ...


def _verbatim(text: str) -> str:
    """Indented, which is code in Markdown whatever it holds."""
    return "\n".join(f"    {line}" for line in text.splitlines())


class TensorBoard:
    def __init__(self, run: Run, id: str | None, options: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides the rows that a killed run wrote after its last checkpoint.
        defaults = {"log_dir": str(run.path / "tensorboard"), "purge_step": run.steps + 1, "flush_secs": 10}
        self._writer, self.id = SummaryWriter(**defaults | options), "events"

    def log(self, row: Mapping[str, float], step: int) -> None:
        for name, value in row.items():
            self._writer.add_scalar(name, value, step)

    def log_table(self, columns: list[str], rows: list[list[Any]], step: int) -> None:
        entries = (
            "\n".join(f"{name}: {cell}" for name, cell in zip(columns, row, strict=True)) for row in rows
        )
        self._writer.add_text(TABLE, _verbatim("\n\n".join(entries)), step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, run: Run, id: str | None, options: dict[str, Any]) -> None:
        import wandb

        # No project is named, which leaves WANDB_PROJECT and `wandb init` in force.
        defaults = {"name": run.name, "dir": str(run.path), "config": run.settings, "reinit": "create_new"}
        options = defaults | {"id": id or secrets.token_hex(6), "resume": "allow"} | options
        self._run = wandb.init(**options)
        self.id = self._run.id
        # Its own step cannot go back, as ours does when a run resumes from before a crash.
        self._run.define_metric("*", step_metric="steps")

    def log(self, row: Mapping[str, float], step: int) -> None:
        self._run.log({**row, "steps": step}, commit=True)

    def log_table(self, columns: list[str], rows: list[list[Any]], step: int) -> None:
        import wandb

        self._run.log({TABLE: wandb.Table(columns=list(columns), data=rows)}, commit=False)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow:
    """Goes through a client, which leaves alone any run that the caller has open."""

    def __init__(self, run: Run, id: str | None, options: dict[str, Any]) -> None:
        from mlflow import MlflowClient, is_tracking_uri_set
        from mlflow.entities import Param

        options = {"run_name": run.name} | options
        # The default store is in the working folder, so the run notes where it was.
        noted, address = run.path / _MLFLOW_STORE, options.pop("tracking_uri", None)
        if id and not address and not is_tracking_uri_set() and noted.exists():
            address = json.loads(noted.read_bytes())["address"]
        self._client = client = MlflowClient(address)
        scheme, _, place = client.tracking_uri.partition(":///")
        if scheme == "sqlite":
            noted.write_text(json.dumps(stamped({"address": f"sqlite:///{Path(place).absolute()}"})))
        name = options.pop("experiment_name", PROJECT)
        if id:
            self.id = id
            client.update_run(id, "RUNNING")
            # A parameter cannot be changed there.
            for key, first in client.get_run(id).data.params.items():
                if key in run.settings and str(run.settings[key]) != first:
                    client.set_tag(id, f"resumed.{key}", run.settings[key])
            return
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        self.id = client.create_run(experiment_id, **options).info.run_id
        client.log_batch(self.id, params=[Param(key, str(value)) for key, value in run.settings.items()])

    def log(self, row: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        # One name that it refuses would cost the whole row.
        metrics = [Metric(re.sub(r"[^\w\-. /]", "_", name), value, now, step) for name, value in row.items()]
        self._client.log_batch(self.id, metrics)

    def log_table(self, columns: list[str], rows: list[list[Any]], step: int) -> None:
        # A file for each step: MLflow adds to a table by reading and writing all of it.
        table = {name: [row[place] for row in rows] for place, name in enumerate(columns)}
        self._client.log_table(self.id, table, f"{TABLE}/{step}.json")

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if failed else "FINISHED")


class Trackio:
    def __init__(self, run: Run, id: str | None, options: dict[str, Any]) -> None:
        import trackio

        # Trackio resumes by name, and folders of different runs may share theirs.
        name = id or f"{run.name}-{secrets.token_hex(3)}"
        options = {"project": PROJECT, "name": name, "config": run.settings, "resume": "allow"} | options
        # In the caller's context, `init` would finish any run that the caller has open.
        self._run = contextvars.Context().run(trackio.init, **options)
        self.id = self._run.name

    def log(self, row: Mapping[str, float], step: int) -> None:
        self._run.log(dict(row), step=step)

    def log_table(self, columns: list[str], rows: list[list[Any]], step: int) -> None:
        import trackio

        cells = [[_verbatim(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
        self._run.log({TABLE: trackio.Table(columns=columns, data=cells)}, step=step)

    def close(self, failed: bool) -> None:
        self._run.finish()


SERVICES: dict[str, type[Service]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
    "trackio": Trackio,
}
"""By the name of their package."""
