"""What the soak does to the server's files: it overwrites the weights, and fills the disk tier's volume."""

import contextlib
import errno
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

VOLUME_BYTES = 8 << 20  # far less than --cache-dir-size, so the tier alone may fill the volume too
FILLER = "filler"


@contextlib.contextmanager
def other_weights(file: Path) -> Iterator[None]:
    """Overwrite a safetensors file in place for a while, and then restore its bytes and its time."""
    before = file.stat()
    _flip_bits(file)
    try:
        yield
    finally:
        _flip_bits(file)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_small_volume(folder: Path) -> list[str]:
    """The words that run a command with a small tmpfs at `folder`, or none if this machine forbids that.

    The mount is in a user namespace, so it needs no root, and it vanishes with the command.
    """
    script = f'mount -t tmpfs -o size={VOLUME_BYTES} tmpfs "$0" && exec "$@"'
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    if (tried := subprocess.run([*words, "true"], capture_output=True, text=True)).returncode:
        print(f"The disk is not filled, for lack of a user namespace: {tried.stderr}", file=sys.stderr)
        return []
    return words


def fill(volume: Path) -> None:
    """Take all of the volume's free space, as another program might."""
    try:
        (volume / FILLER).write_bytes(bytes(2 * VOLUME_BYTES))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    else:
        raise RuntimeError(f"{volume} is not the small volume.")


def free(volume: Path) -> None:
    (volume / FILLER).unlink(missing_ok=True)


def _flip_bits(file: Path) -> None:
    """Flip a low bit of every fourth byte after the header. The file stays valid, and its numbers finite."""
    content = np.memmap(file, np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    content[start + 2 :: 4] ^= 0x10  # This is in the mantissa of a float32, a bfloat16 and a float16.
    content.flush()
