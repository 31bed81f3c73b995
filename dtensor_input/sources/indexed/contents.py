"""Whether the data and the seeds are those that a state, or another client, has."""

import warnings

from ...core.types import Json
from ...tables.base import Table, digest

_KEY = "the data's fingerprint"


class Contents:
    """The fingerprints of a source's tables, by their names in a mix."""

    def __init__(self, tables: dict[str | None, Table], checked: bool) -> None:
        self._tables, self._checked = tables, checked
        self.fingerprints = {name: table.fingerprint() for name, table in tables.items()}

    def to_compare(self, strictly: bool) -> dict[str, Json]:
        """For the other clients: a difference in our own tables is an error, else a warning."""
        found = {
            name: fingerprint
            for name, fingerprint in self.fingerprints.items()
            if strictly == (self._tables[name].stored and self._checked)
        }
        if len(found) > 8:
            return {_KEY: digest(list(found.items()))}
        return {_KEY: found.get(None, found)} if found else {}

    def check(self, saved: dict[str | None, Json]) -> None:
        """Refuses, or warns of, tables whose fingerprint is not the saved one."""
        other = [
            name
            for name, fingerprint in self.fingerprints.items()
            if self._checked and fingerprint and saved.get(name) not in (None, fingerprint)
        ]
        if not other:
            return
        which = "" if other == [None] else f" in the sources {other!s:.500}"
        problem = (
            f"The state is from other data{which}: the rows are as many, but their content or "
            "order differs, so rows could be repeated and lost."
        )
        way_out = "If it was repaired on purpose, pass DTensorDataset(check_data=False)."
        if any(self._tables[name].stored for name in other):
            raise ValueError(f"{problem} Give the same files in the same order. {way_out}")
        warnings.warn(f"{problem} {way_out}", stacklevel=1)


def warn_of_seed(what: str, given: int | None, saved: int) -> None:
    if given not in (None, saved):
        warnings.warn(
            f"{what} is {given}, but the state was saved with {saved}. The run goes on with "
            f"{saved}, so that no row is repeated or lost.",
            stacklevel=1,
        )
