"""The state of users and items. Only the default policy's records have changed, and `editions` has the arithmetic."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.markers import ProgressMarker
from banditlib.learning.records import Records
from banditlib.policies.base import Shape
from banditlib.store.history import RunHistory
from banditlib.store.latest import latest_rows, without_retired
from banditlib.store.layouts import fingerprint
from banditlib.store.migrate.editions import Conversion, convert
from banditlib.store.migrate.markers import edition_of, outdated
from banditlib.store.schemas import ITEM_STATE
from banditlib.store.tables import Tables


def conversion_of(
    marker: ProgressMarker, label: str, shape: Shape, shared: bytes, items: Mapping[str, bytes]
) -> Conversion:
    """For an `outdated` policy of this commit."""
    settings = marker.settings
    (variant,) = Config.of_run(settings, [label]).variants()
    edition = edition_of(settings["policies"][label])
    assert edition is not None
    return convert(variant, shape, edition, marker.layouts.get(label), shared, items)


def converted_users(conversion: Conversion, ids: Iterable[str], stored: Iterable[bytes]) -> list[bytes]:
    users = conversion.users(pa.array(list(ids), pa.string()), b"".join(stored))
    return [user.tobytes() for user in users]


class Upgrade(NamedTuple):
    """One commit's state in the present format. Where it is stored in that, nothing changes."""

    shared: dict[str, bytes]  # By policy.
    conversions: dict[str, Conversion]

    @classmethod
    def of(
        cls, tables: Tables, item_table: str, first_segment: int, marker: ProgressMarker, encoding: Encoding
    ) -> "Upgrade":
        """The marker's items are the current rows of `item_table` from `first_segment` on."""
        shared = dict(marker.shared_state or ())
        conversions = {}
        if labels := outdated(marker.settings):
            stored = tables.collect(item_table, ITEM_STATE, first_segment, marker.segment)
            current = without_retired(latest_rows(stored, "item_id"))
            for label in labels:
                own = current.filter(pc.field("policy") == label)
                items = dict(zip(own["item_id"].to_pylist(), own["state"].to_pylist(), strict=True))
                conversions[label] = conversion_of(marker, label, _shape(encoding), shared[label], items)
        return cls(shared | {label: own.shared for label, own in conversions.items()}, conversions)

    def rows(self, stored: pa.RecordBatch) -> pa.RecordBatch:
        """Current rows of a state table, without those of retired items."""
        rows = without_retired(stored)
        if not self.conversions:
            return rows
        is_user = "user_id" in rows.schema.names
        ids, states = rows["user_id" if is_user else "item_id"].to_pylist(), rows["state"].to_pylist()
        policies = rows["policy"].to_pylist()
        for label, conversion in self.conversions.items():
            places = [place for place, policy in enumerate(policies) if policy == label]
            if is_user:
                converted = converted_users(conversion, (ids[at] for at in places), (states[at] for at in places))
            else:
                converted = [conversion.items[ids[place]] for place in places]
            for place, state in zip(places, converted, strict=True):
                states[place] = state
        return rows.set_column(rows.schema.get_field_index("state"), "state", pa.array(states, pa.binary()))


def upgraded(learnt: RunHistory) -> ProgressMarker:
    """The last marker, with the settings and layouts that it will have once its state is converted."""
    last, encoding = learnt.last, learnt.first.encoding
    if not outdated(last.settings):
        return last
    assert encoding is not None
    policies, layouts = dict(last.settings["policies"]), dict(last.layouts)
    for variant in Config.of_run(last.settings, outdated(last.settings)).variants():
        policies[variant.label] = variant.as_stored()
        layouts[variant.label] = fingerprint(Records.of(variant.policy, _shape(encoding), variant.models_context))
    return last.model_copy(update={"settings": last.settings | {"policies": policies}, "layouts": layouts})


def _shape(encoding: Encoding) -> Shape:
    return Shape(encoding.item_features, encoding.user_features)
