"""Writing a file whole or not at all."""

import os
import secrets
from pathlib import Path

type File = str | os.PathLike[str]


def _is_replaceable(path: Path) -> bool:
    """A device or a pipe is not."""
    return path.is_file() or not path.exists()


def _failure(path: File, error: OSError) -> OSError:
    return type(error)(f"Cannot write {path}: {error.strerror or error}.")


def _draft_of(path: Path) -> Path:
    return path.resolve().with_name(f".sbmtl-{secrets.token_hex(6)}.part")


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if _is_replaceable(path):
        try:
            (draft := _draft_of(path)).touch(exist_ok=False)
            draft.unlink()
        except OSError as error:
            raise _failure(path, error) from None


def write_whole(destination: File, content: bytes | memoryview) -> None:
    """Write beside the destination, and take its place only once all is on the disk."""
    check_destination(path := Path(destination))
    draft = _draft_of(path)
    try:
        if not _is_replaceable(path):
            path.write_bytes(content)
            return
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path.resolve())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise _failure(destination, error) from None
    finally:
        if draft.exists():
            draft.unlink()
