import sys
from pathlib import Path

import pytest

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import parse
from tfalloc_magic.shares.environment import find_python, import_environment


def test_an_environments_python_is_found_and_its_link_is_not_followed(tmp_path, monkeypatch):
    python = tmp_path / "env/bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(python.parent))
    for text in ("env", "env/bin", "env/bin/python", "python"):
        assert Path(find_python(text)) == python
    with pytest.raises(SettingsError, match="no bin/python"):
        find_python(".")


def test_the_users_own_log_level_stands_unless_one_is_given(monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")
    assert import_environment(parse("")) == {"TF_CPP_MIN_LOG_LEVEL": "2"}
    assert import_environment(parse("loglevel=info")) == {"TF_CPP_MIN_LOG_LEVEL": "0"}
