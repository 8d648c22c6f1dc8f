"""Atomic writes and their temporary files."""

import pytest

from sb3_accelq import files


@pytest.mark.parametrize("name", ["a" * 255, "\u6a21" * 85, "a" + "\U0001f600" * 63])
def test_write_accepts_longest_name(name, tmp_path):
    files.require_writable(tmp_path / name)
    files.write_text(tmp_path / name, "text")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "text")]


def test_failed_write_keeps_previous_file(tmp_path):
    files.write_text(path := tmp_path / "model", "previous")
    with pytest.raises(KeyboardInterrupt), files.atomic_write(path) as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"


@pytest.mark.parametrize("name", ["run[1].zip", "\u6a21" * 80])
def test_remove_temporary_files_ignores_other_targets(name, tmp_path):
    with files.atomic_write(tmp_path / f"{name}.old"):
        other_paths = set(tmp_path.iterdir())
        with pytest.raises(FileNotFoundError), files.atomic_write(tmp_path / name):
            files.remove_temporary_files(tmp_path / name)
        assert set(tmp_path.iterdir()) == other_paths
