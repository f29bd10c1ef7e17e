"""Small files in each published layout. Observation t is filled with t, action t is 10 + t, reward 20 + t."""

import gzip
import hashlib
import io
import json
import tarfile
import zlib
from fractions import Fraction
from types import SimpleNamespace

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import scipy.sparse
import tfrecord
from PIL import Image
from test_dataset_tables import cache as cache
from test_dataset_tables import listed

from rl_buffers import FrameStack, datasets
from rl_buffers.datasets import DatasetError

SEEN, ACTION, REWARD = np.array([1, 2, 3]), np.array([11, 12]), np.array([21.0, 22.0])
TERMINATED = [(1, 11, 21, 2, 0, 0), (2, 12, 22, 3, 1, 0)]
TRUNCATED = [(1, 11, 21, 2, 0, 0), (2, 12, 22, 3, 0, 1)]


def frames(values, *shape):
    return np.broadcast_to(np.array(values, np.uint8).reshape(-1, *[1] * len(shape)), (len(values), *shape))


def test_roboset_in_simulation_logs_a_reward_with_the_next_row(tmp_path):
    with h5py.File(tmp_path / "door.h5", "w") as file:
        for name, done in [("Trial10", True), ("Trial2", False)]:
            trial = file.create_group(name)
            trial.update(observations=frames(SEEN, 4).astype(np.float16), actions=[[11], [12], [np.nan]])
            trial.update({"rewards": [9, 21, 22], "done": [False, False, done], "env_infos/solved": SEEN})
    assert listed(tmp_path) == [TRUNCATED, TERMINATED]
    assert datasets.load(tmp_path).column(("info", "env_infos", "solved")).tolist() == [1, 2, 1, 2]
    with h5py.File(tmp_path / "door.h5", "a") as file:
        del file["Trial10/rewards"]
        with pytest.raises(DatasetError, match=r"door\.h5, Trial10 has no 'rewards'"):
            listed(tmp_path)
        file["Trial10/rewards"] = [1]
        with pytest.raises(DatasetError, match="Trial10 is ragged: 'rewards' has 1 rows"):
            listed(tmp_path)


def test_roboset_from_the_replay_tool_ends_at_its_first_done_and_is_observed_in_its_infos(tmp_path):
    with h5py.File(tmp_path / "door.h5", "w") as file:
        rows = {"observations": np.zeros((4, 0)), "actions": np.ones((4, 1)), "rewards": [0, 1, 2, 3]}
        file.create_group("Trial0").update(rows | {"done": [False, False, True, False]})
    with pytest.raises(DatasetError, match="'observations' is empty"):
        list(datasets.read(tmp_path))
    with h5py.File(tmp_path / "door.h5", "a") as file:
        file["Trial0"].update(
            {"env_infos/obs_dict/hand": [[5.0], [6], [7], [8]], "env_infos/obs_dict/time": [0, 1, 2, 3]}
        )
    (after,) = (each["next"] for each in datasets.read(tmp_path))
    assert list(after["observation"].keys()) == ["hand"]
    assert (after["observation", "hand"].tolist(), after["terminated"].tolist()) == (
        [[6], [7]],
        [False, True],
    )


def test_d4rl_is_fetched_by_name(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(observations=[[1.0]], actions=[[2.0]], rewards=[3.0], terminals=[1], timeouts=[0])
    asked = []
    monkeypatch.setattr(
        "rl_buffers.datasets.formats.download", lambda url: asked.append(url) or tmp_path / "a.hdf5"
    )
    assert len(datasets.load("d4rl:hopper-medium-replay-v2")) == 1
    assert asked[0].endswith("/offline_rl/gym_mujoco_v2/hopper_medium_replay-v2.hdf5")
    with pytest.raises(DatasetError, match="nearest are hopper-medium-v2"):
        datasets.load("d4rl:hoper-medium-v2")


def test_roboset_from_the_robot(tmp_path):
    with h5py.File(tmp_path / "toast.h5", "w") as file:
        data = {"ctrl_arm": frames([11, 12, 0], 7) * 1.0, "ctrl_ee": np.ones((3, 1)), "time": SEEN}
        file.create_group("Trial0/data").update(
            data | {"qp_arm": frames(SEEN, 7), "rgb_top": frames(SEEN, 4, 6, 3)}
        )
        file["Trial0/config/solved"] = [1.0]
    (steps,) = datasets.read(tmp_path / "toast.h5")
    assert steps["action"].tolist() == [[11] * 7 + [1], [12] * 7 + [1]]
    assert sorted(steps["observation"].keys()) == ["qp_arm", "rgb_top"]
    assert steps["next", "observation", "rgb_top"][:, 0, 0, 0].tolist() == [2, 3]
    assert (steps["next", "truncated"].tolist(), steps["info", "config", "solved"].tolist()) == (
        [0, 1],
        [1, 1],
    )


def test_v_d4rl_rows_hold_the_action_that_led_to_them(tmp_path):
    rows = {"action": np.array([[0], [11], [12]]), "reward": np.array([0, 21, 22])}
    with h5py.File(tmp_path / "shard_1.hdf5", "w") as file:
        file.update({name: np.concatenate([values] * 2) for name, values in rows.items()})
        file.update(observation=frames([*SEEN, *SEEN], 3, 8, 8), step_type=[0.0, 1, 2] * 2)
        file["discount"] = [1, 1, 1, 1, 1, 0]
    assert listed(tmp_path / "shard_1.hdf5") == [TRUNCATED, TERMINATED]
    np.savez(tmp_path / "episode-3.npz", image=frames(SEEN, 8, 8, 3), discount=np.ones(3), **rows)
    assert listed(tmp_path / "episode-3.npz") == [TRUNCATED]


def test_gen_dgrl_loose_and_archived_runs_no_pickled_code(tmp_path):
    arrays = {"observations": frames(SEEN, 3, 8, 8) * np.float32(1), "dones": np.array([False, True])}
    arrays |= {"actions": ACTION[:, None], "rewards": REWARD[:, None]}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    np.save(tmp_path / "b.npy", arrays)
    with tarfile.open(tmp_path / "coinrun.tar.xz", "w:xz", preset=0) as archive:
        archive.add(tmp_path / "b.npy", "coinrun/b.npy")
    assert listed(tmp_path) == [TERMINATED] * 3
    assert listed(tmp_path / "b.npy", max_steps=2) == [[(1, 11, 21, 2, 0, 1)]]
    assert next(datasets.read(tmp_path))["observation"].element_size() == 1
    np.save(tmp_path / "b.npy", arrays | {"note": Fraction(1, 2)})
    with pytest.raises(DatasetError, match=r"b\.npy .* pickled fractions\.Fraction, and only arrays"):
        listed(tmp_path)


def test_atari_shards_lose_their_padding_and_stale_rows(tmp_path):
    seen = np.array([0, 0, 0, 1, 2, 0, 0, 0, 4, 5, 6, 0, 0, 0, 7, 8, 99])
    arrays = {
        "observation": frames(seen, 84, 84),
        "action": (seen + 10).astype(np.int32),
        "reward": seen + 20.0,
    }
    arrays = {f"$store$_{name}": values for name, values in arrays.items()}
    arrays |= {"$store$_terminal": np.isin(seen, [2, 6]).astype(np.uint8), "add_count": np.array(2 * 17 - 1)}
    for name, values in arrays.items():
        with gzip.open(tmp_path / f"{name}_ckpt.1.gz", "wb") as file:
            np.save(file, values)
    timed_out, cut = [(4, 14, 24, 5, 0, 0), (5, 15, 25, 6, 0, 1)], [(7, 17, 27, 8, 0, 1)]
    assert listed(tmp_path, max_steps=3) == [[(1, 11, 21, 2, 0, 0), (2, 12, 22, 2, 1, 0)], timed_out, cut]
    batch = datasets.load(tmp_path, shards=[1], frame_stack=FrameStack(4)).sample(64)
    assert batch[batch["action"] == 16][0]["observation"][:, 0, 0].tolist() == [4, 4, 5, 6]
    with pytest.raises(DatasetError, match=r"has no shard 0, only \[1\]"):
        listed(tmp_path, shards=[0])


def png(pixels):
    Image.fromarray(np.ascontiguousarray(pixels)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_open_x_decodes_each_kind_of_feature(tmp_path):
    def described(kind, dtype, *shape, **more):
        return {kind: {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **more}}

    def group(**features):
        return {"featuresDict": {"features": features}}

    seen = group(
        image=described("image", "uint8", 4, 6, 3),
        depth=described("image", "float32", 4, 6, 1),
        state=described("tensor", "float64", 2, encoding="zlib"),
        instruction={"text": {}},
    )
    flags = dict.fromkeys(["is_first", "is_last", "is_terminal"], described("tensor", "bool"))
    step = group(
        observation=seen,
        action=described("tensor", "float32", 2),
        reward=described("tensor", "float32"),
        **flags,
    )
    (tmp_path / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": step}})))
    writer = tfrecord.TFRecordWriter(str(tmp_path / "bridge-train.tfrecord-00000-of-00001"))
    for terminal in (0, 1):
        lists = {
            "observation/image": ([png(frame) for frame in frames(SEEN, 4, 6, 3)], "byte"),
            "observation/depth": (
                [png(np.full((4, 6, 1), t / 4, np.float32).view(np.uint8)) for t in SEEN],
                "byte",
            ),
            "observation/state": ([zlib.compress(np.array([t, 0.0]).tobytes()) for t in SEEN], "byte"),
            "observation/instruction": (["öffne".encode()] * 3, "byte"),
            "action": ([11, 0, 12, 0, 0, 0], "float"),
            "reward": ([0, 0, terminal], "float"),
            "is_first": ([1, 0, 0], "int"),
            "is_last": ([0, 0, 1], "int"),
            "is_terminal": ([0, 0, terminal], "int"),
        }
        writer.write({f"steps/{name}": values for name, values in lists.items()})
        writer.write({f"steps/{name}": ([], kind) for name, (_, kind) in lists.items()})
    writer.close()
    steps = datasets.load(tmp_path).get()
    after = steps["next", "observation"]
    assert after["image"][:, 3, 5, 2].tolist() == after["state"][:, 0].tolist() == [2, 3, 2, 3]
    assert after["depth"][:, 3, 5].tolist() == [[0.5], [0.75]] * 2
    assert steps["action"].tolist() == [[11, 0], [12, 0]] * 2
    assert steps["next", "reward"].tolist() == steps["next", "terminated"].tolist() == [0, 0, 0, 1]
    assert steps["next", "truncated"].tolist() == [0, 1, 0, 0]
    assert steps[0]["info", "observation", "instruction"] == "öffne"
    assert "depth" not in next(datasets.read(tmp_path, exclude=["observation/depth"]))["observation"]
    with pytest.raises(DatasetError, match="no TFRecord files of the split 'val'"):
        listed(tmp_path, split="val")
    whole = datasets.load(tmp_path, keep_last=True).get()
    assert whole["action"][:, 0].tolist() == [11, 12, 0] * 2
    assert whole["next", "reward"].tolist() == whole["next", "terminated"].tolist() == [0] * 5 + [1]
    shard = next(tmp_path.glob("*-00001"))
    shard = shard.rename(str(shard).replace("-00001", "-00004"))
    with pytest.warns(UserWarning, match="only 1 of the 4 shards"):
        next(datasets.read(tmp_path))
    shard.rename(str(shard).replace("tfrecord", "array_record"))
    with pytest.raises(DatasetError, match="ArrayRecord"):
        next(datasets.read(tmp_path))


@pytest.fixture
def minari_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(
        "minari.storage.hosting.download_dataset", lambda name: pytest.fail(f"Fetched {name}")
    )
    return tmp_path


@pytest.mark.filterwarnings("ignore:.*(is set to None|env_spec is None)")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_reads_what_we_write_and_we_what_it_writes(minari_home, data_format):
    box, choice = gymnasium.spaces.Box(0, 9, (2,)), gymnasium.spaces.Discrete(20)
    spaces = {"observation_space": gymnasium.spaces.Tuple([box, choice]), "action_space": choice}
    seen, last = (frames(SEEN, 2).astype(np.float32), SEEN + 5), np.array([False, True])
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=seen,
            actions=ACTION,
            rewards=REWARD,
            terminations=last & terminated,
            truncations=last & truncated,
            infos={"lives": SEEN[:, None]},
        )
        for terminated, truncated in [(True, False), (False, True), (True, True)]
    ]
    minari.create_dataset_from_buffers("toy/theirs-v0", buffers, data_format=data_format, **spaces)
    steps = datasets.load("minari:toy/theirs-v0").get()
    assert steps["next", "observation", "1"].tolist() == [7, 8] * 3
    assert steps["info", "lives"][:, 0].tolist() == [1, 2] * 3
    assert steps["next", "info", "lives"][:, 0].tolist() == [2, 3] * 3
    assert len(datasets.load(minari_home / "toy" / "theirs-v0")) == 6
    episodes = list(datasets.read("minari:toy/theirs-v0"))
    datasets.write(episodes, "minari:toy/ours-v0", data_format=data_format, **spaces)
    for ours, theirs in zip(minari.load_dataset("toy/ours-v0"), buffers, strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))
    with pytest.raises(DatasetError, match="already has a dataset toy/ours-v0"):
        datasets.write(episodes, "minari:toy/ours-v0")
    with pytest.raises(DatasetError, match="Episode 1 has no 'action'"):
        datasets.write([episodes[0], episodes[1].exclude("action")], "minari:toy/broken-v0")
    assert not (minari_home / "toy" / "broken-v0").exists()


def test_openml_through_scikit_learn(tmp_path, monkeypatch):
    """scikit-learn runs whole, with this function in place of the network."""
    arff = (
        b"@relation t\n@attribute age numeric\n@attribute job {cook,vet}\n@attribute class {no,yes}\n@data\n"
    )
    arff += b"30,vet,yes\n?,cook,no\n50,vet,no\n"
    about = {"id": "7", "name": "t", "version": "1", "status": "active", "format": "ARFF", "file_id": "1"}
    about |= {
        "url": "http://127.0.0.1/t.arff",
        "description": "",
        "md5_checksum": hashlib.md5(arff).hexdigest(),
    }
    features = [
        {"index": str(index), "name": name, "data_type": kind, "is_target": str(name == "class").lower()}
        | {"is_ignore": "false", "is_row_identifier": "false", "number_of_missing_values": "0"}
        for index, (name, kind) in enumerate([("age", "numeric"), ("job", "nominal"), ("class", "nominal")])
    ]
    pages = {
        "data/7": {"data_set_description": about},
        "features/7": {"data_features": {"feature": features}},
        "qualities/7": {"data_qualities": {"quality": [{"name": "NumberOfInstances", "value": "3"}]}},
    }

    class Reply(io.BytesIO):
        def info(self):
            return {}

    def answer(request, **_):
        found = [page for name, page in pages.items() if request.full_url.endswith(name)]
        return Reply(json.dumps(found[0]).encode() if found else arff)

    monkeypatch.setattr("sklearn.datasets._openml.urlopen", answer)
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
    steps = datasets.load("openml:7").get()
    assert steps["observation"].tolist() == [[30, 0, 1], [40, 1, 0], [50, 0, 1]]
    assert steps["action"].tolist() == [1, 0, 0]


def test_openml_takes_sparse_tables_and_refuses_regression(monkeypatch):
    table = SimpleNamespace(
        frame=None, feature_names=["a", "b"], target_names=["y"], target=np.array(["n", "p"], object)
    )
    table.data = scipy.sparse.csr_matrix([[0.0, 2], [3, 0]])
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda **_: table)
    assert [each["observation"].tolist() for each in datasets.read("openml:8")] == [[[0, 2]], [[3, 0]]]
    table.target = np.array([1.5, 2.5])
    with pytest.raises(DatasetError, match="as in regression"):
        list(datasets.read("openml:8"))
    assert len(list(datasets.read("openml:8", label="y"))) == 2
