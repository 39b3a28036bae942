import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import torchtailor as tt
from support.profiles import sample_profile
from torchtailor.records import files

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "profile-v1.json"


def test_round_trip(tmp_path):
    profile = sample_profile(assumptions=("\N{SNOWMAN} and \ud800",))
    profile.save(tmp_path / "a profile.json")
    loaded = tt.load(tmp_path / "a profile.json")
    assert loaded == profile
    assert type(loaded) is tt.Profile


def test_version_1_stays_readable():
    profile = tt.load(VERSION_1)
    assert (profile.params, profile.macs.total, profile.memory.peak) == (3500, 12 * 10**9, 8 * 2**30)
    assert profile.modules["layers.2.fc"].output_shapes == ((2, 8),)
    assert profile.ops[0].input_shapes == ((2, 4), (4, 8))


def test_showing_a_profile_does_not_import_torch():
    code = "import sys, torchtailor; str(torchtailor.load(sys.argv[1])); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, VERSION_1], check=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_from_windows(tmp_path, encoding):
    (tmp_path / "p.json").write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert tt.load(tmp_path / "p.json") == tt.load(VERSION_1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: b"", "it is empty"),
        (lambda text: text[:300], r"at line \d+, column \d+"),
        (lambda text: b"\x80\x04\x95 a pickle", "not text"),
        (lambda text: b"[" * 100_000, "nested too deeply"),
        (lambda text: b"[]", "one object"),
        (lambda text: b'{"model_type": "gpt2"}', 'not a torchtailor profile.*no "kind"'),
        (lambda text: text.replace(b'"profile"', b'"invoice"'), "its kind is 'invoice'"),
        (lambda text: text.replace(b'"version": 1', b'"version": 99'), "version 99.*newer.*Upgrade"),
        (lambda text: text.replace(b'"version": 1', b'"version": "1"'), 'needs a "version"'),
        (lambda text: text.replace(b'"version": 1', b'"version": 1, "params": 1'), "'params' appears twice"),
        (lambda text: text.replace(b'"macs": 64', b'"macs": "64"'), r"damaged profile: \.ops\[0\]\.macs"),
    ],
)
def test_a_bad_file_gives_one_clear_error(tmp_path, damage, message):
    (tmp_path / "bad.json").write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(tt.TailorError, match=message) as caught:
        tt.load(tmp_path / "bad.json")
    assert "bad.json" in str(caught.value)


def test_missing_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(tt.TailorError, match="No such file"):
        tt.load(tmp_path / "absent.json")
    with pytest.raises(tt.TailorError, match="folder does not exist"):
        sample_profile().save(tmp_path / "absent" / "p.json")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    with pytest.raises(tt.TailorError, match="larger than 100 bytes"):
        tt.load(VERSION_1)


def test_migrations_run_in_order(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Size:
        bits: int

    migrations = {1: lambda old: {"bytes": 1024 * old["kib"]}, 2: lambda old: {"bits": 8 * old["bytes"]}}
    (tmp_path / "old.json").write_text(json.dumps({"kind": "size", "version": 1, "kib": 2}))
    assert files.Format("size", 3, migrations).load(Size, tmp_path / "old.json") == Size(16384)


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    (tmp_path / "p.json").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sample_profile().save(tmp_path / "p.json")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"p.json": "old"}


def test_saving_keeps_a_link_and_its_targets_permissions(tmp_path):
    target, link = tmp_path / "target.json", tmp_path / "link.json"
    target.touch(mode=0o600)
    link.symlink_to(target)
    sample_profile().save(link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert tt.load(target) == sample_profile()
