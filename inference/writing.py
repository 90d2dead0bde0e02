"""This module writes a file whole or not at all, so that a failure leaves no partial file."""

import os
import secrets
from pathlib import Path

type File = str | os.PathLike[str]


def _is_replaceable(path: Path) -> bool:
    """Say whether a new file can take this path's place. A device or a pipe cannot be replaced."""
    return path.is_file() or not path.exists()


def _write_error(path: File, error: OSError) -> OSError:
    """Restate an error so that it names the user's path, and not the temporary file."""
    return type(error)(f"Cannot write {path}: {error.strerror or error}.")


def _temporary_path_beside(path: Path) -> Path:
    """Return a random name in the folder that the path leads to, where a rename is atomic."""
    return path.resolve().with_name(f".sbmtl-{secrets.token_hex(6)}.part")


def check_destination(path: Path) -> None:
    """Raise OSError if a file cannot be written at this path. Any file there is left as it is."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if _is_replaceable(path):
        try:
            temporary = _temporary_path_beside(path)
            temporary.touch(exist_ok=False)
            temporary.unlink()
        except OSError as error:
            raise _write_error(path, error) from None


def write_whole(destination: File, content: bytes | memoryview) -> None:
    """Write a temporary file beside the destination, and rename it once all of it is on the disk.

    A file that is replaced keeps its permissions. A device or a pipe is written to directly.
    """
    path = Path(destination)
    check_destination(path)
    temporary = _temporary_path_beside(path)
    try:
        if not _is_replaceable(path):
            path.write_bytes(content)
            return
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            temporary.chmod(path.stat().st_mode)
        temporary.replace(path.resolve())
    except BrokenPipeError:
        raise  # The reader has stopped reading, which is no fault of the destination.
    except OSError as error:
        raise _write_error(destination, error) from None
    finally:
        if temporary.exists():
            temporary.unlink()
