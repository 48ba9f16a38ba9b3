"""Finds the data files of some paths, folders, globs and URLs."""

import functools
import importlib.util
from collections.abc import Hashable, Sequence
from pathlib import Path
from urllib.parse import unquote

from nestc_runtime.data.paths import Sources, describe, each_source, is_url, local_files
from nestc_runtime.data.remote import RemotePath, remote_files
from nestc_runtime.errors import DataError, NoDataError

DataPath = Path | RemotePath

_PLAIN_DELTA_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}


def find_files(sources: Sources, may_be_empty: bool = False) -> tuple[DataPath, ...]:
    """The files of each source in turn, in the order of their names: `part-2` before `part-10`.

    A file that is reached twice, through a link or by two sources, comes once.
    """
    files: dict[Hashable, DataPath] = {}
    for source in each_source(sources):
        try:
            found = remote_files(source, None) if is_url(source) else local_files(source)
            for identity, file in _distinct(_current(source, found)).items():
                files.setdefault(identity, file)
        except NoDataError:
            if not may_be_empty:
                raise
        except OSError as error:
            raise DataError(f"{describe(source)}: {error.strerror or error}") from error
    return tuple(files.values())


def data_path(name: str) -> DataPath:
    """The file for which `os.fspath` gave this."""
    return RemotePath.from_url(name) if is_url(name) else Path(name)


def _distinct(files: Sequence[DataPath]) -> dict[Hashable, DataPath]:
    """A file keeps the name with the fewest links, so `latest` does not move it in the order."""
    real_folder = functools.cache(Path.resolve)
    chosen: dict[Hashable, DataPath] = {}
    for file in files:
        identity: Hashable = file
        if isinstance(file, Path):
            identity = file.resolve() if file.is_symlink() else real_folder(file.parent) / file.name
            if (status := file.stat()).st_nlink > 1 and status.st_ino:
                identity = status.st_dev, status.st_ino
        if identity not in chosen or _links(file) < _links(chosen[identity]):
            chosen.pop(identity, None)
            chosen[identity] = file
    return chosen


def _links(file: DataPath) -> int:
    return sum(path.is_symlink() for path in (file, *file.parents)) if isinstance(file, Path) else 0


def _current(source: str, files: Sequence[DataPath]) -> Sequence[DataPath]:
    """A table format keeps the files of earlier versions beside those of the current one."""
    if len(files) == 1 and describe(source).endswith(files[0].name):
        return files  # asked for by name

    @functools.cache
    def live_files(folder: DataPath) -> frozenset[Path] | None:
        folder = folder.resolve()
        if (folder / "_delta_log").is_dir():
            return _delta_files(folder)
        if (folder / ".hoodie").is_dir():
            raise _refusal(folder, "a Hudi table, whose files also hold earlier versions of rows")
        if _is_iceberg(folder / "metadata"):
            raise _refusal(folder, "an Iceberg table, whose files also hold deleted rows")
        return None if folder.parent == folder else live_files(folder.parent)

    def is_current(file: DataPath) -> bool:
        live = live_files(file.parent) if file.name.endswith(".parquet") else None
        return live is None or file.resolve() in live

    if not (current := list(filter(is_current, files))):
        raise NoDataError(f"{describe(source)}: the Delta table has no rows here")
    return current


def _is_iceberg(metadata: DataPath) -> bool:
    return metadata.is_dir() and any(".metadata.json" in each.name for each in metadata.iterdir())


def _delta_files(folder: DataPath) -> frozenset[Path]:
    if not isinstance(folder, Path):
        raise _refusal(folder, "a Delta table, which is read only from a local folder")
    if not importlib.util.find_spec("deltalake"):
        raise DataError(f"{folder}: a Delta table needs its library: pip install 'nestc[delta]'")
    import deltalake

    try:
        table = deltalake.DeltaTable(folder)
        protocol, settings = table.protocol(), table.metadata().configuration
        uris = table.file_uris()
    except Exception as error:  # its errors have no common base
        raise DataError(f"{folder}: cannot be read as a Delta table: {error}") from error
    features = set(protocol.reader_features or ()) - _PLAIN_DELTA_FEATURES - {"columnMapping"}
    if settings.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if features:
        named = ", ".join(sorted(features))
        raise _refusal(folder, f"a Delta table with {named}, so its files alone are not its rows")
    return frozenset(_delta_file(folder, uri) for uri in uris)


def _delta_file(folder: Path, uri: str) -> Path:
    name = uri.removeprefix("file://")
    for path in map(Path, (name, unquote(name))):
        if path.is_file() and folder in path.parents:
            return path.resolve()
    raise DataError(f"{folder}: the Delta table lists {name}, which is not in its folder")


def _refusal(folder: DataPath, what: str) -> DataError:
    return DataError(f"{folder}: this is {what}; export its current rows to plain Parquet")
