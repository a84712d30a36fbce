"""Finds datasets that change their own records as they are read."""

from typing import Any

from ....replayer.state.calls import Location
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class RecordAltered(Rule):
    """Reading a record changes the dataset's own copy of it, a little more in every epoch.

    Indexing an array gives a view, and so does `torch.from_numpy`. A transform that works in place
    then writes to the stored data, which is normalized or masked again each time it is read.

    ## Example

    ```python
    row = torch.from_numpy(self.rows[index])
    row -= self.mean
    ```

    Use instead:

    ```python
    row = torch.from_numpy(self.rows[index])
    row = row - self.mean
    ```

    ## Limits

    - Only a few records of the first batch are checked, in contiguous arrays that are attributes of
      the dataset, or items of its lists and dictionaries. Memory that could be unmapped is not
      read, which includes a stored tensor that shares a NumPy array's.
    - A record must change twice in one process. A worker that ends with its epoch takes the change
      with it.
    """

    needs = (Fact.STORED_RECORDS,)
    event_types = (events.StoredRecord,)

    def prepare(self) -> None:
        self._has_record = False

    def why_not_applicable(self) -> str | None:
        return None if self._has_record else "no dataset keeps its records in arrays that were read"

    def on_event(self, event: Any) -> None:
        self._has_record = True
        if not event.altered:
            return
        state = self.state
        batch = state.last.get(events.Batch) or messages.UNKNOWN_LOCATION
        at = Location(state.definitions.stack(event.stack) or batch.stack, state.step, state.order)
        evidence = [RawEvidence(at, "the stored record changed here, as when it was read before")]
        message = f"each read of a record alters the dataset's own copy, in `{event.altered}`"
        fix = "copy the record before anything changes it in place"
        self.report(at.stack, RawFinding(Severity.WARNING, message, at, evidence, fix))
