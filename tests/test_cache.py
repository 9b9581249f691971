import os

from tests import cache


def test_the_programs_that_were_used_longest_ago_are_deleted(tmp_path):
    for name, last_used in {"a-cache": 2, "b-cache": 1, "c-cache": 3, "notes": 0}.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (last_used, 0))
    cache.trim(tmp_path, largest_bytes=250)
    assert sorted(os.listdir(tmp_path)) == ["a-cache", "c-cache", "notes"]
