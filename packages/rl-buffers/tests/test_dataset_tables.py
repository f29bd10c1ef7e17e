"""Plain tables, writing, the cache and downloads."""

import functools
import http.server
import threading

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from rl_buffers import NStep, ReplayBuffer, Slices, datasets, export_hdf5
from rl_buffers.datasets import DatasetError, table
from rl_buffers.datasets.steps import complete

HEADER = "obs_0,obs_1,action,reward,terminated,truncated"
ROWS = ["0,0.5,1,1.5,0,0", "1,0.5,0,2,1,0", "10,0.5,1,3,0,0", "11,0.5,1,4,0,0", "12,0.5,0,5,0,1"]
# (observation, action, reward, next observation, terminated, truncated): the time-out has no successor.
STEPS = [[(0, 1, 1.5, 1, 0, 0), (1, 0, 2, 1, 1, 0)], [(10, 1, 3, 11, 0, 0), (11, 1, 4, 12, 0, 1)]]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RL_DATASETS_CACHE", str(folder))
    return folder


def listed(source, **options):
    """Each step of each episode, with the first number of each entry."""
    keys = [
        "observation",
        "action",
        *(("next", k) for k in ("reward", "observation", "terminated", "truncated")),
    ]
    return [
        list(zip(*(steps[key].reshape(len(steps), -1)[:, 0].tolist() for key in keys), strict=True))
        for steps in datasets.read(source, **options)
    ]


def saved(folder, text, name="steps.csv"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


def episode(length, terminated, truncated, nested=False):
    seen, last = torch.randn(length + 1, 3), torch.arange(length) == length - 1
    seen = TensorDict(position=seen, door_1=seen[:, 0].long(), batch_size=[length + 1]) if nested else seen
    flags = {"terminated": last & terminated, "truncated": last & truncated, "done": last}
    following = {"observation": seen[1:], "reward": torch.randn(length), **flags}
    steps = {"observation": seen[:-1], "action": torch.randn(length, 2), "log_prob": -torch.rand(length)}
    return TensorDict(steps | {"is_init": last.roll(1), "next": following}, [length])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("suffix", ["", ".rlb", ".hdf5", ".npz", ".parquet", ".csv"])
def test_what_is_written_is_read_and_loaded_bit_for_bit(tmp_path, suffix, nested):
    episodes = [episode(*ending, nested) for ending in [(3, True, False), (1, False, True), (4, True, True)]]
    path = tmp_path / f"steps{suffix}"
    datasets.write(iter(episodes), path)
    exact = {"rtol": 0, "atol": 0, "check_dtype": suffix != ".csv"}
    assert_close([e.to_dict() for e in datasets.read(path)], [e.to_dict() for e in episodes], **exact)
    dataset = datasets.load(path)
    assert_close(dataset.get().exclude("index").to_dict(), torch.cat(episodes).to_dict(), **exact)
    assert dataset.episode_lengths().tolist() == [3, 1, 4]
    assert_close(
        dataset.episode_returns(), torch.stack([e["next", "reward"].double().sum() for e in episodes])
    )
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=8))
def test_missing_successors_are_the_next_row_of_the_same_episode(ends):
    expected, fresh = [], True
    for row, (terminated, truncated) in enumerate(ends):
        if terminated or not (truncated or row == len(ends) - 1):
            expected.append([row, row + (not terminated), terminated, truncated, fresh])
        elif not fresh:
            expected[-1][3] = True
        fresh = terminated or truncated
    rows, (terminated, truncated) = np.arange(len(ends)), np.array(ends).T
    given = {("observation",): rows, ("action",): rows, ("next", "reward"): rows}
    found = complete("", given | {("next", "terminated"): terminated, ("next", "truncated"): truncated})
    keys = [("action",), *(("next", key) for key in ("observation", "terminated", "truncated")), ("is_init",)]
    assert np.stack([found[key] for key in keys], 1).tolist() == expected


@pytest.mark.parametrize("chunk_bytes", [1, 2**26])
def test_d4rl_keeps_time_outs_apart_with_and_without_successors(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(table, "_CHUNK_BYTES", chunk_bytes)
    seen, _, action, reward, terminal, timeout = np.array([row.split(",") for row in ROWS], float).T
    path = tmp_path / "hopper_medium-v2.hdf5"
    with h5py.File(path, "w") as file:
        file.update(observations=seen[:, None], actions=action[:, None], rewards=reward[:, None])
        file.update({"terminals": terminal > 0, "timeouts": timeout > 0, "infos/qpos": seen})
        file.update({"infos/action_log_probs": -reward, "metadata/algorithm": "SAC", "metadata/bias": seen})
    assert listed(path) == STEPS
    last = list(datasets.read(path))[1]
    assert (last["log_prob"].tolist(), last["info"].to_dict().keys()) == ([-3, -4], {"qpos"})
    with h5py.File(path, "a") as file:
        del file["timeouts"]
    with pytest.warns(UserWarning, match="marks no time-outs"):
        listed(path)
    assert listed(path, max_steps=2) == [[STEPS[0][0], (1, 0, 2, 1, 1, 1)], [(10, 1, 3, 11, 0, 1)]]
    with h5py.File(path, "a") as file:
        file["next_observations"] = np.array([[1], [2], [11], [99], [13]])
    assert [steps[-1][3:] for steps in listed(path)] == [(2, 1, 0), (99, 0, 1), (13, 0, 1)]


CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
VARIANTS = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "german": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "title and gaps": "Run 7, monday\n\n" + CLEAN.replace("\n", "\n,,,,,\n") + HEADER,
    "savetxt": "# " + CLEAN,
    "typed": CLEAN.replace(HEADER, "Obs 1,Obs 2,Action,Reward,Terminal,Time-out").replace(",", " , "),
    "words": CLEAN.replace("0,0\n", "False,FALSE\n").replace("1,0\n", "True,no\n"),
    "index and notes": "\n".join(f"{n or ''},{row},note" for n, row in enumerate([HEADER, *ROWS])),
    "lists": CLEAN.replace("obs_0,obs_1", "obs").replace(",0.5", " 0.5]").replace("\n", "\n[")[:-1],
    "done and truncated": CLEAN.replace("terminated", "done").replace("0,1\n", "1,1\n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_as_people_save_it_gives_the_same_steps(tmp_path, variant):
    assert listed(saved(tmp_path, VARIANTS[variant])) == STEPS


def test_other_names_and_episode_numbers(tmp_path):
    rows = ["a,0,1,1.5,0", "a,1,0,2,1", "b,10,1,3,0", "b,11,1,4,0", "b,12,0,5,0", "c,20,0,0,0"]
    path = saved(tmp_path, "\n".join(["episode,x,push,gain,done", *rows]))
    columns = {"observation": ["x"], "action": "push", "reward": "gain", "terminated": "done"}
    assert listed(path, columns=columns) == STEPS
    assert listed(path, columns=columns | {"reward": None})[0][0][2] == 0
    with pytest.raises(DatasetError, match="row 8: episode a goes on after another one"):
        listed(saved(tmp_path, path.read_text() + "\na,2,0,0,0"), columns=columns)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("reward", "gain"), " has no reward column among .*'gain'"),
        (CLEAN.replace("obs_1", "obs_2"), " has the column 'obs_2', but none numbered 1"),
        (CLEAN.replace("truncated", "reward"), " has both 'reward' and 'reward'"),
        (
            CLEAN.replace("terminated,truncated", "done,x"),
            " has a done column, which does not tell time-outs",
        ),
        (CLEAN.replace("1,3,0,0", "1,3,0"), ", line 4 is ragged: it has 5 cells"),
        (CLEAN.replace("1,3,0,0", "1,,0,0"), ", line 4: 'reward' is ''"),
        (CLEAN.replace("1,3,0,0", "1,nan,0,0"), ", line 4: 'reward' is 'nan'"),
        (CLEAN.replace("1,3,0,0", "1,3,2,0"), ", row 4: 'terminated' is 2.0, but needs 0 or 1"),
        (CLEAN.replace("1.5", '"1,5"'), ", line 2: 'reward' is '1,5'.*decimal=','"),
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), " mixes decimal marks"),
        (VARIANTS["lists"].replace("[11 0.5]", "[11]"), ", line 5 is ragged: 'obs' has 1 numbers, but 2"),
        (CLEAN.replace("10,", "#DIV/0!,"), ", line 4: 'obs_0' is '#DIV/0!'"),
        (CLEAN.replace("0.5", "(0.5)"), ", line 2: 'obs_1' is '.0.5.'"),
        (CLEAN.encode("utf-16"), " is not UTF-8"),
        (HEADER, " holds no steps"),
        ("\n", " is empty"),
    ],
)
def test_a_bad_csv_is_named_with_the_place(tmp_path, cache, text, message):
    with pytest.raises(DatasetError, match=r"steps\.csv" + message):
        datasets.load(saved(tmp_path, text))
    assert not list(cache.glob("*.rlb*"))


def test_ragged_arrays_gaps_and_damage_are_named(tmp_path):
    arrays = {"obs": np.ones((3, 2)), "actions": np.ones(3), "rewards": np.ones(3), "terminals": np.ones(3)}
    arrays["timeouts"] = np.zeros(3)
    np.savez(tmp_path / "a.npz", **arrays | {"rewards": np.ones(2)})
    np.savez(tmp_path / "b.npz", **arrays | {"rewards": np.array([0, 0, np.inf])})
    np.savez(tmp_path / "c.npz", **arrays | {"obs": np.array([{}, {}, {}])})
    pyarrow.parquet.write_table(pyarrow.table(arrays | {"obs": [[1], [2], [3, 4]]}), tmp_path / "d.parquet")
    for name, message in {
        "a.npz": " is ragged: 'rewards' has 2 rows, but 'obs' has 3",
        "b.npz": r", row 2: \('next', 'reward'\) is inf",
        "c.npz": ": 'obs' is not an array",
        "d.parquet": ", row 2: 'obs' has a gap, or another length",
        **dict.fromkeys(["e.npz", "e.hdf5"], " is damaged"),
        **dict.fromkeys(["e.parquet", "e.tar"], " cannot be read as"),
        "e.txt": " does not end in one of",
    }.items():
        with pytest.raises(DatasetError, match=name + message):
            datasets.load(saved(tmp_path, "some text", name) if name[0] == "e" else tmp_path / name)
    with pytest.raises(DatasetError, match="has no option 'max_step', only"):
        datasets.load(tmp_path / "a.npz", max_step=3)


def test_a_folder_is_one_dataset_of_what_all_its_files_have(tmp_path):
    first, second = episode(2, True, False), episode(3, False, True)
    datasets.write([first], tmp_path / "2.rlb")
    datasets.write([second.exclude("log_prob")], tmp_path / "more" / "10.npz")
    dataset = datasets.load(tmp_path)
    assert_close(dataset.column("action"), torch.cat((first["action"], second["action"])))
    assert "log_prob" not in dataset.sample(1)
    datasets.write([first.set("action", torch.zeros(2, 5))], tmp_path / "3.rlb")
    with pytest.raises(
        DatasetError, match=r"3.rlb has 'action' of shape \[5\], but .*2.rlb began with \[2\]"
    ):
        datasets.load(tmp_path)


def test_the_cache_is_reused_until_the_file_changes_and_is_read_only(tmp_path, cache):
    path = saved(tmp_path, CLEAN)
    assert datasets.load(path, unit=NStep(2, 0.5)).get([0])["next", "reward"].item() == 1.5
    (file,) = cache.glob("*.rlb")
    written = file.stat().st_mtime_ns
    dataset = datasets.load(path, unit=Slices(2), seed=1)
    assert file.stat().st_mtime_ns == written
    batch = dataset.sample(16)
    dataset.seed(1)
    assert_close(dataset.sample(16)["index"], batch["index"])
    assert set(map(tuple, batch["index"].tolist())) == {(0, 1), (2, 3)}
    with pytest.raises(RuntimeError, match="read-only"):
        dataset.extend(batch)
    assert datasets.load(saved(tmp_path, CLEAN.replace("1.5", "7.25"))).episode_returns().tolist() == [
        9.25,
        7,
    ]
    assert len(list(cache.glob("*.rlb"))) == 1
    assert dataset.episode_returns().tolist() == [3.5, 7]


def test_a_replay_buffer_and_its_export_are_datasets_with_the_open_episode_cut(tmp_path):
    buffer = ReplayBuffer(10)
    buffer.extend(torch.cat([episode(2, True, False), episode(4, True, False)[:3]]))
    buffer.save(tmp_path / "replay.rlb")
    export_hdf5(buffer, tmp_path / "replay.hdf5")
    assert listed(tmp_path / "replay.rlb") == listed(tmp_path / "replay.hdf5")
    assert [(len(steps), *steps[-1][4:]) for steps in listed(tmp_path / "replay.rlb")] == [
        (2, 1, 0),
        (3, 0, 1),
    ]


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    path = saved(tmp_path, CLEAN)
    with pytest.raises(DatasetError, match=r"Episode 1 has no \('next', 'reward'\)"):
        datasets.write([episode(2, True, False), episode(2, True, False).exclude(("next", "reward"))], path)
    assert listed(path) == STEPS


def test_a_url_is_downloaded_once(tmp_path, monkeypatch):
    saved(tmp_path, CLEAN)
    requested = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, code, *_):
            requested.append((self.path, code))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert listed(f"{url}/steps.csv") == listed(f"{url}/steps.csv") == STEPS
            assert requested == [("/steps.csv", 200)]
            for _ in range(2):
                with pytest.raises(DatasetError, match=r"Cannot download .*absent\.csv"):
                    datasets.load(f"{url}/absent.csv")
        finally:
            server.shutdown()


def test_a_url_that_ends_in_a_slash_is_a_folder(tmp_path):
    (tmp_path / "logs").mkdir()
    saved(tmp_path / "logs", CLEAN)
    assert listed(f"{tmp_path.as_uri()}/") == STEPS


def test_a_labelled_table_is_episodes_of_one_step(tmp_path):
    path = saved(tmp_path, "size,colour,kind\n1,red,oak\n?,blue,ash\n3,red,oak\n")
    steps = datasets.load(path, label="kind").get()
    assert steps["observation"].tolist() == [[1, 0, 1], [2, 1, 0], [3, 0, 1]]
    assert (steps["action"].tolist(), steps["next", "terminated"].all()) == ([1, 0, 1], True)
    with pytest.raises(DatasetError, match="line 4: 'size' is '3kg'"):
        datasets.load(saved(tmp_path, path.read_text().replace("3", "3kg")), label="kind")
