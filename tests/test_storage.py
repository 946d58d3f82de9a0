import os

import pytest

from kenroute.errors import InputError
from kenroute.storage import adopt, claim, output, sole_writer


def put(path, text):
    with output(path) as draft:
        draft.write_text(text)


def test_only_our_own_unchanged_file_is_replaced(tmp_path):
    path = tmp_path / "new" / "deep" / "rows.jsonl"
    put(path, "one")
    put(path, "two")
    assert [one.stat().st_mode & 0o777 for one in (path, path.parent, path.parent.parent)] == [0o600, 0o700, 0o700]

    path.write_text("edited")
    with pytest.raises(InputError, match="was changed after"):
        put(path, "three")
    (tmp_path / "own").write_text("mine")
    with pytest.raises(InputError, match="not written by this command"):
        claim([tmp_path / "own"])
    assert (path.read_text(), (tmp_path / "own").read_text()) == ("edited", "mine")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_under_any_name(tmp_path, link):
    put(tmp_path / "rows", "one")
    link(tmp_path / "rows", tmp_path / "other")
    with pytest.raises(InputError, match="is an input"):
        claim([tmp_path / "rows"], reads=[tmp_path / "other"])


def test_one_command_does_not_replace_anothers_file(tmp_path):
    put(tmp_path / "rows", "one")
    with pytest.raises(InputError, match="not written by this command"):
        claim([tmp_path / "rows"], by="calibrate")


def test_a_file_that_appears_while_the_work_is_done_is_kept(tmp_path):
    with pytest.raises(InputError), output(tmp_path / "rows"):
        (tmp_path / "rows").write_text("mine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_adopted_file_leaves_one_copy_of_each_version(tmp_path):
    path = tmp_path / "policy.yaml"
    for text in ("one", "two", "one"):
        path.write_text(text)
        adopt(path)
        put(path, "new")
    assert [copy.read_text() for copy in sorted(tmp_path.glob("*.bak"))] == ["one", "two"]


def test_the_lock_spares_a_users_own(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with sole_writer(tmp_path):
        pass
    assert (tmp_path / ".lock").read_text() == "mine"
