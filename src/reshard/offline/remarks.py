"""The problems and notes that `inspect` and `verify` show."""

from __future__ import annotations

from reshard.core.errors import DamageError, ReshardError, StorageError
from reshard.core.findings import Finding
from reshard.offline.opening import Opened


class Remarks:
    """A checkpoint's findings, and what else a closer look at it meets. Each is listed once."""

    def __init__(self, opened: Opened) -> None:
        self.problems = {(f.error.where, f.error.cause): str(f) for f in opened.problems}
        self.notes = dict.fromkeys(opened.admitted.notes)
        self._files = {finding.error.where for finding in opened.problems if finding.of_file}

    def meet(self, error: ReshardError, lead: str = "") -> None:
        """Damage is a problem, and any other refusal a note that begins with `lead`."""
        if isinstance(error, StorageError):
            raise error  # it says nothing about the checkpoint
        if isinstance(error, DamageError):
            self.blame(error)
        else:
            self.notes[f"{lead}{error}"] = None

    def blame(self, error: ReshardError) -> None:
        if error.where not in self._files:
            self.problems.setdefault((error.where, error.cause), str(Finding(error)))
