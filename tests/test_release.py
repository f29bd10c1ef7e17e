"""The checks that stand before a release."""

import io
import tarfile
import zipfile

import pytest

import release
from distributions import sdist_errors, wheel_errors
from projects import range_errors, read_projects, with_siblings


def tree(root, low="0.1.0", side="0.1.0"):
    """`app` needs `middle`, which needs `low`, and with an extra `side`."""
    projects = {
        ".": ("rl-layers", "0.1.0", [], []),
        "packages/app": ("app", "0.1.0", ["middle>=0.1,<0.2", "torch>=99"], ["side[x]>=0.1,<0.2"]),
        "packages/low": ("rl-low", low, [], []),
        "packages/middle": ("middle", "0.1.3", ["RL_low>=0.1,<0.2"], []),
        "packages/side": ("side", side, [], []),
    }
    for folder, (name, version, needs, extra) in projects.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        lines = f"{name=}\n{version=}\ndependencies={needs}\noptional-dependencies.more={extra}"
        (root / folder / "pyproject.toml").write_text(f"[project]\n{lines}")
    return read_projects(root)


@pytest.mark.parametrize("version", ["0.1.0", "0.1.10", "0.1.1rc1"])
def test_a_version_inside_the_range_is_admitted(tmp_path, version):
    assert range_errors(tree(tmp_path, low=version)) == []


@pytest.mark.parametrize("version", ["0.0.9", "0.2.0", "0.2.0rc1", "0.10.0"])
def test_a_version_outside_the_range_stops_the_release_before_any_build(tmp_path, version):
    tree(tmp_path, low=version)
    with pytest.raises(
        SystemExit, match=f"middle needs rl-low<0.2,>=0.1, but the tree holds rl-low {version}"
    ):
        release.main(tmp_path)
    assert not (tmp_path / "dist").exists()


def test_the_range_of_an_extra_counts(tmp_path):
    errors = range_errors(tree(tmp_path, side="0.2.0"))
    assert errors == ["app needs side[x]<0.2,>=0.1, but the tree holds side 0.2.0."]


def test_a_project_is_uploaded_after_all_that_it_may_need(tmp_path):
    order = list(tree(tmp_path))
    assert order[2:] == ["middle", "app", "rl-layers"]
    assert set(order[:2]) == {"rl-low", "side"}


def test_an_install_leaves_out_the_siblings_of_extras(tmp_path):
    assert with_siblings(tree(tmp_path), "app") == {"app", "middle", "rl-low"}


TRACKED = {"LICENSE", "csrc/module.cpp", "src/rl_buffers/py.typed", "src/rl_buffers/presets.yaml"}


def test_an_sdist_holds_the_tracked_files_and_no_others(tmp_path):
    sdist = tmp_path / "a.tar.gz"
    with tarfile.open(sdist, "w:gz") as archive:
        for name in TRACKED - {"csrc/module.cpp"} | {"PKG-INFO", "notes.txt"}:
            archive.addfile(tarfile.TarInfo(f"a-1/{name}"), io.BytesIO())
    assert sdist_errors(sdist, TRACKED) == [
        "a.tar.gz lacks csrc/module.cpp.",
        "a.tar.gz holds notes.txt, which git does not track.",
    ]


@pytest.mark.parametrize("core", ["_core.cpython-311-darwin.so", "_core.cp311-win_amd64.pyd"])
def test_a_wheel_needs_its_data_its_licence_and_its_core(tmp_path, core):
    def errors(*names):
        with zipfile.ZipFile(tmp_path / "a.whl", "w") as archive:
            for name in ("a-1.dist-info/METADATA", *names):
                archive.writestr(name, "")
        return wheel_errors(tmp_path / "a.whl", TRACKED)

    lacking = ["LICENSE", "rl_buffers/_core", "rl_buffers/presets.yaml", "rl_buffers/py.typed"]
    assert errors() == [f"a.whl lacks {name}." for name in lacking]
    assert errors("a-1.dist-info/licenses/LICENSE", f"rl_buffers/{core}", *lacking[2:]) == []
