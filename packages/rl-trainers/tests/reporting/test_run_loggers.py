"""The heavy tests start the real services, and run only where loopback is the only network."""

import csv
import json
import sys
import threading

import psutil
import pytest
import torch

import rl_trainers
from rl_trainers import Callback, RunError, Trainer
from rl_trainers.reporting import loggers
from rl_trainers.reporting.services import SERVICES

SMALL = {"num_envs": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8], "steps": 64, "log_every": 32}
QUIET_SERVICES = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # Its system monitor knows a cloud metadata address.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_CONSOLE": "off",
}


def train(out, *names, **settings):
    return rl_trainers.train("ppo", env="CartPole-v1", out=out, quiet=True, loggers=names, **SMALL | settings)


def logged(run, column="entropy"):
    with (run / "metrics.csv").open() as file:
        return [(int(row["steps"]), pytest.approx(float(row[column]))) for row in csv.DictReader(file)]


class Crash(Callback):
    def on_log(self, trainer, row):
        if row["steps"] == 128:
            raise ZeroDivisionError


@pytest.fixture
def service(monkeypatch):
    """Takes the place of wandb, and calls `hook` with the name of each method."""

    class Recording:
        calls, id = [], "first"

        def __init__(self, run, id, options):
            self.note("open", id, options, run.settings)

        def log(self, row, step):
            self.note("log", step, row["entropy"])

        def close(self, failed):
            self.note("close", failed)

        def note(self, *call):
            self.calls.append(call)
            Recording.hook(call[0])

        hook = str

    monkeypatch.setitem(SERVICES, "wandb", Recording)
    monkeypatch.setattr(loggers, "require", lambda *packages: None)
    return Recording


def test_a_service_gets_the_rows_and_after_a_resume_its_id(tmp_path, service):
    run = train(tmp_path, "wandb", logger_options={"wandb": {"key": "secret"}}).path
    (_, id, options, settings), *rows, closing = service.calls
    assert (id, options, settings["algorithm"], settings["hidden"]) == (None, {"key": "secret"}, "ppo", [8])
    assert "secret" not in str(settings)
    assert [row[1:] for row in rows] == logged(run)
    assert closing == ("close", False)
    service.calls.clear()
    with pytest.raises(ZeroDivisionError):
        Trainer.load(run, steps=128).run(quiet=True, callbacks=[Crash()])
    assert (service.calls[0][1], service.calls[-1]) == ("first", ("close", True))


@pytest.mark.parametrize("method", ["open", "log", "close"])
def test_a_failing_service_is_reported_once_and_changes_nothing(tmp_path, service, caplog, method):
    def fail(called):
        if called == method:
            raise ConnectionError("the server is down")

    service.hook = fail
    failing, plain = train(tmp_path / "a", "wandb"), train(tmp_path / "b")
    assert caplog.text.count("the server is down") == 1
    assert logged(failing.path) == logged(plain.path)
    torch.testing.assert_close(failing.algorithm.state_dict(), plain.algorithm.state_dict(), rtol=0, atol=0)


def test_a_hanging_service_does_not_hold_training_up(tmp_path, service, monkeypatch, caplog):
    released = threading.Event()
    service.hook = lambda called: called == "log" and released.wait()
    monkeypatch.setattr(loggers, "CLOSING_SECONDS", 0.01)
    try:
        assert train(tmp_path, "wandb").steps == 64
    finally:
        released.set()
    assert "may lose its last rows" in caplog.text


def test_a_missing_package_or_a_misspelt_logger_is_said_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(RunError, match="pip install trackio"):
        train(tmp_path, "trackio")
    with pytest.raises(RunError, match="Did you mean 'wandb'"):
        train(tmp_path, logger_options={"wanbd": {}})
    assert not (tmp_path / "config.yaml").exists()


def test_a_run_that_fails_in_its_first_batch_leaves_no_file_of_its_logger(tmp_path, service):
    class Refuse(Callback):
        def on_update(self, trainer, batch, metrics):
            raise RunError("a bad batch")

    service.hook = lambda called: called == "open" and (tmp_path / "wandb/offline-run").mkdir(parents=True)
    with pytest.raises(RunError, match="a bad batch"):
        train(tmp_path, "wandb", callbacks=[Refuse()])
    assert service.calls[-1] == ("close", True)
    assert train(tmp_path, "wandb").steps == 64
    assert (tmp_path / "wandb/offline-run").exists()


def test_ids_of_a_newer_format_are_left_alone_and_training_goes_on(tmp_path, service, caplog):
    ids = train(tmp_path, "wandb").path / "loggers.json"
    ids.write_text('{"format": 99}')
    assert Trainer.load(tmp_path, steps=96).run(quiet=True).steps == 96
    assert "loggers.json has format 99" in caplog.text
    assert ids.read_text() == '{"format": 99}'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The services read their environment once, when they are imported."""
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        pytest.skip("needs a network namespace with only loopback: nox -s loggers")
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (QUIET_SERVICES | {"HOME": folder, "TRACKIO_DIR": folder / "trackio"}).items():
            patch.setenv(name, str(value))
        for name in ("MLFLOW_TRACKING_URI", "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
            patch.delenv(name, raising=False)
        patch.chdir(folder)
        yield folder


@pytest.fixture
def resumed(home, tmp_path, caplog):
    """Trains with a real logger, and resumes. Returns the folder and the logger's id."""

    def run(name, **options):
        path = train(tmp_path / "my run", name, logger_options={name: options}).path
        Trainer.load(path, steps=128).run(quiet=True)
        assert not [each for each in caplog.records if each.name.startswith("rl_trainers.reporting")]
        assert [step for step, _ in logged(path)] == [32, 64, 96, 128]
        return path, json.loads((path / "loggers.json").read_text())[name]

    return run


@pytest.mark.heavy
def test_tensorboard_shows_each_row_once_after_a_crash(home, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(tmp_path, "tensorboard").path
    with pytest.raises(ZeroDivisionError):
        Trainer.load(run, steps=160).run(quiet=True, callbacks=[Crash()])
    Trainer.load(run).run(quiet=True)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("entropy")
    assert [(event.step, event.value) for event in events] == logged(run)
    assert len(events) == 5


@pytest.mark.heavy
def test_wandb_gets_both_parts_under_one_id(resumed):
    from wandb.proto.wandb_internal_pb2 import Record

    run, id = resumed("wandb", project="robots")
    records = []
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        # LevelDB's log: after the file's header, a checksum, a length and a type stand before each record.
        data, place = file.read_bytes(), 7
        assert len(data) < 2**15
        while place < len(data):
            end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
            records.append(Record.FromString(data[place + 7 : end]))
            place = end
    runs = [record.run for record in records if record.HasField("run")]
    assert [(each.run_id, each.project, each.display_name) for each in runs] == [(id, "robots", "my run")] * 2
    assert {item.key: item.value_json for item in runs[0].config.update}["env"] == '"CartPole-v1"'
    history = [record.history for record in records if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in h.item} for h in history]
    assert [(row["steps"], row["entropy"]) for row in rows] == logged(run)


@pytest.mark.heavy
def test_mlflow_keeps_one_finished_run(resumed):
    run, id = resumed("mlflow", experiment_name="robots", tags={"team": "a"})
    import mlflow

    client = mlflow.MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("robots").experiment_id])
    assert (found.info.run_id, found.info.run_name, found.info.status) == (id, "my run", "FINISHED")
    assert (found.data.params["env"], found.data.tags["team"]) == ("CartPole-v1", "a")
    assert [(each.step, each.value) for each in client.get_metric_history(id, "entropy")] == logged(run)


@pytest.mark.heavy
def test_trackio_keeps_one_run(resumed):
    run, name = resumed("trackio", project="robots")
    from trackio.sqlite_storage import SQLiteStorage

    assert SQLiteStorage.get_runs("robots") == [name]
    assert [(row["step"], row["entropy"]) for row in SQLiteStorage.get_logs("robots", name)] == logged(run)


@pytest.mark.heavy
@pytest.mark.parametrize("name", SERVICES)
def test_a_real_service_that_refuses_its_options_does_not_stop_training(home, tmp_path, caplog, name):
    assert train(tmp_path, name, logger_options={name: {"projekt": "a"}}).steps == 64
    assert f"The {name} logger did not start" in caplog.text
    assert "projekt" in caplog.text


@pytest.mark.heavy
@pytest.mark.parametrize("name", SERVICES)
def test_a_real_service_stores_completions_as_text(home, tmp_path, caplog, name):
    from colour_task import ColourTask

    rows, sizes = (
        [{"prompt": "sky\n<b>*a*</b>", "answer": "blue"}],
        {"steps": 1, "batch_size": 1, "samples": 2},
    )
    run = ColourTask(tmp_path).train("grpo", tmp_path / "run", task=rows, loggers=[name], **sizes).path
    assert not [each for each in caplog.records if each.name.startswith("rl_trainers.reporting")]
    id = json.loads((run / "loggers.json").read_text())[name]
    if name == "tensorboard":
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from tensorboard.plugin_util import markdown_to_safe_html

        [event] = EventAccumulator(str(run / name)).Reload().Tensors("completions/text_summary")
        assert "sky\n&lt;b&gt;*a*&lt;/b&gt;" in markdown_to_safe_html(event.tensor_proto.string_val[0])
    elif name == "trackio":
        from trackio.sqlite_storage import SQLiteStorage

        [table] = [row["completions"] for row in SQLiteStorage.get_logs("rl", id) if "completions" in row]
        assert table["_value"][0]["prompt"] == "    sky\n    <b>*a*</b>"
    else:
        files = run.rglob("completions*.table.json") if name == "wandb" else home.rglob("completions/1.json")
        table = json.loads(next(files).read_text())
        assert (table["columns"][0], table["data"][0][0]) == ("prompt", rows[0]["prompt"])
