"""Windows cannot delete a mapped file, and denies symbolic links to most users. Linux can emulate both."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.projects import write_model_and_data

import trimkit
from trimkit.core import files


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the mappings from /proc")
@pytest.mark.parametrize("source", ["arrays", "python"])
def test_evaluate_unmaps_temporary_files_before_deleting_them(source, tmp_path, monkeypatch):
    write_model_and_data(tmp_path)
    (tmp_path / "stream.py").write_text(
        f"import numpy as np\narrays = np.load({str(tmp_path / 'data.npz')!r})\n"
        "def load(): return zip(arrays['x'], arrays['y'])"
    )
    location = {
        "arrays": {"path": str(tmp_path / "data.npz")},
        "python": {"factory": f"{tmp_path}/stream.py:load"},
    }
    remove_tree, mapping_counts = shutil.rmtree, []

    def count_mappings(path, **keywords):
        mapping_counts.append(Path("/proc/self/maps").read_text().count(str(path)))
        remove_tree(path, **keywords)

    monkeypatch.setattr(shutil, "rmtree", count_mappings)
    trimkit.evaluate(tmp_path / "net.onnx", {"source": source, **location[source]})

    assert len(mapping_counts) >= 2
    assert not np.any(mapping_counts)


def test_a_denied_symbolic_link_becomes_a_junction_on_windows_only(tmp_path, monkeypatch):
    def deny_link(*_, **__):
        raise OSError("A required privilege is not held by the client")

    junctions, link, target = {}, tmp_path / "link", tmp_path / "target"
    monkeypatch.setattr(Path, "symlink_to", deny_link)
    monkeypatch.setitem(sys.modules, "_winapi", SimpleNamespace(CreateJunction=junctions.__setitem__))
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="linux"))
    with pytest.raises(OSError, match="privilege"):
        files.link_directory(link, target)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    files.link_directory(link, target)

    assert junctions == {str(target): str(link)}
