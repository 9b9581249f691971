"""JAX's persistent cache, which the tests keep outside the clone so that every clone shares it."""

import os

from platformdirs import user_cache_path

FOLDER = user_cache_path("ardist-tests")
LARGEST_BYTES = 10**9


def settings():
    """JAX's environment variables. Without a folder to write to, the tests only take longer."""
    try:
        FOLDER.mkdir(parents=True, exist_ok=True)
    except OSError:
        return {}
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(FOLDER),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return variables if os.access(FOLDER, os.W_OK) else {}


def trim(folder=FOLDER, largest_bytes=LARGEST_BYTES):
    """Deletes the programs that were used longest ago, until the rest fit.

    JAX's own limit lists the whole folder at each write, and the tests write many thousands.
    """
    files = {path: path.stat() for path in folder.glob("*-cache")}
    kept_bytes = 0
    for path in sorted(files, key=lambda path: files[path].st_atime, reverse=True):
        kept_bytes += files[path].st_size
        if kept_bytes > largest_bytes:
            path.unlink(missing_ok=True)
