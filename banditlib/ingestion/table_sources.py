"""Finding the sources of a table. A Delta table or a folder of Parquet is one source, and any other file is its own."""

import itertools
from collections.abc import Container, Iterable, Sequence

from banditlib.core.errors import BanditError
from banditlib.formats.table.files import is_parquet
from banditlib.store.listing import Files, Source

BRIEF_BYTES = 2**25  # Less than this is read on the driver sooner than a Spark job could start.


def is_brief(sources: Iterable[Source]) -> bool:
    return sum(source.size for source in sources) < BRIEF_BYTES


def find_tables(files: Files, patterns: Sequence[str], except_paths: Container[str] = ()) -> list[Source]:
    """In order of name."""
    folders = {}
    others = []
    for match in files.all_matches(patterns):
        folder = folder_as_table(files, match.path, except_paths) if match.is_folder else None
        if folder is None:
            others.append(match)
        else:
            folders[match.path] = folder
    found = sorted([*folders.values(), *files.files_in(others)], key=lambda source: source.name)
    for one, other in itertools.pairwise(found):
        if one.name == other.name:
            raise BanditError(f"{one.path} and {other.path} have the same name; rename one or leave it out")
    return [source for source in found if source.path not in except_paths]


def folder_as_table(files: Files, folder: str, except_paths: Container[str] = ()) -> Source | None:
    """None unless it is a Delta table, or holds nothing but Parquet."""
    commit = files.last_delta_commit(folder)
    data = [file for file in _parquet_files(files, folder, only=commit is None) if file.path not in except_paths]
    parts = data if commit is None else [*data, commit]
    if not parts:
        return None
    return Source(
        folder,
        size=sum(part.size for part in parts),
        modified=max(part.modified for part in parts),
        is_folder=True,
        files=tuple(file.path for file in data),
        delta_version=None if commit is None else int(commit.name.removesuffix(".json")),
    )


def _parquet_files(files: Files, folder: str, only: bool) -> list[Source]:
    """With those in folders called `key=value`. With `only`, a folder that holds other files too gives none."""
    found = []
    for child in files.children(folder):
        if not child.is_folder:
            found.append(child)
        elif "=" in child.name:
            found += _parquet_files(files, child.path, only=True)
    parquet = sorted(file for file in found if is_parquet(file.name))
    return [] if only and len(parquet) < len(found) else parquet
