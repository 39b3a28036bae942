"""Replaces a set of files in a folder, all of them or none."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from torchtailor.errors import InputError
from torchtailor.records.files import StrPath, as_path, fatal_signals_held, writing


@contextlib.contextmanager
def replacing(folder: StrPath, former: Collection[str], index: str) -> Iterator[Path]:
    """Yield an empty folder, whose files take the place of `former` in `folder` if the block succeeds.

    Other files there are never touched. The file `index` leaves first and arrives last, so a reader that
    finds it finds the rest. The folder is made if it is new.
    """
    target = as_path(folder)
    with writing(folder):
        made = [each for each in (target, *target.parents) if not os.path.lexists(each)]
        try:
            target.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".torchtailor-", dir=target) as scratch:
                new, old = Path(scratch, "new"), Path(scratch, "old")
                new.mkdir()
                old.mkdir()
                yield new
                _swap(target, new, old, former, index)
        except BaseException:
            for each in made:
                with contextlib.suppress(OSError):
                    each.rmdir()
            raise


@fatal_signals_held()
def _swap(target: Path, new: Path, old: Path, former: Collection[str], index: str) -> None:
    present, arriving = {each.name for each in target.iterdir()}, {each.name for each in new.iterdir()}
    if clashes := sorted((present & arriving).difference(former)):
        raise InputError(
            f"Cannot write {target / clashes[0]}: a file of that name is there. Name another folder."
        )
    leaving = [name for name in present.intersection(former) if not (target / name).is_dir()]
    moves = [(target / name, old / name) for name in sorted(leaving, key=lambda name: name != index)]
    moves += [(new / name, target / name) for name in sorted(arriving, key=lambda name: name == index)]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                destination.rename(source)
        raise
