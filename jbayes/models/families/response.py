"""From the arguments and columns that describe a response to the entries of a model's data."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError, is_count, listing
from jbayes.inputs import columns, ids, outcomes
from jbayes.inputs.encoding import with_levels
from jbayes.inputs.formulas import Design, missing_responses, new_columns
from jbayes.models.families.base import Family, Places
from jbayes.models.families.continuous import Normal, Student
from jbayes.models.families.counts import (
    NO_TRIALS,
    NOT_A_COUNT,
    Binomial,
    NegativeBinomial,
    Poisson,
)
from jbayes.models.families.ordinal import Ordinal
from jbayes.models.families.times import Exponential, Weibull
from jbayes.numerics.records import Tree

if TYPE_CHECKING:
    import pandas as pd

    from jbayes.models.core.specification import Options

FAMILIES: dict[str, type[Family]] = {
    "normal": Normal,
    "t": Student,
    "binomial": Binomial,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "ordinal": Ordinal,
    "weibull": Weibull,
    "exponential": Exponential,
}
# Arguments that name a column: those that every row needs, and those that may have blanks.
_NEEDED = ("trials", "offset", "exposure", "residual_by")
_OPTIONAL = ("weights", "residual_variance", "upper", "entry")
_MOST_CATEGORIES = 100
# An offset with a wider range than this cannot be the log of an exposure.
_WIDEST_OFFSET = 50
_LIMITS = ("censored", "truncated")
_CLASHES = (
    ("weights", "residual_variance"),
    ("residual_by", "residual_variance"),
    ("censored", "truncated"),
    ("censored", "upper"),
    ("entry", "truncated"),
)
CHECKS: dict[str, Any] = {
    "trials": (is_count, NOT_A_COUNT),
    "offset": (np.isfinite, "is missing or infinite"),
    "exposure": (lambda x: np.isfinite(x) & (x > 0), "is not above 0"),
    "weights": (lambda x: np.isfinite(x) & (x >= 0), "is negative, missing or infinite"),
    "residual_variance": (lambda x: np.isfinite(x) & (x > 0), "is missing, or not above 0,"),
}


@dataclass(frozen=True)
class Response:
    family: Family
    # The name of the column for each argument that has one.
    columns: dict[str, str]
    # The values of the event column that mark an event, and the arguments that are pairs of limits.
    marks: Any
    limits: dict[str, Any]
    # An ordinal response's categories, and the levels of the factor that has a sigma for each.
    categories: Any = None
    strata: Any = None

    @classmethod
    def of(cls, options: "Options") -> "Response":
        """`options` has an attribute for each argument."""
        if not isinstance(options.family, str) or options.family not in FAMILIES:
            raise InputError(f"family must be one of {listing(FAMILIES)}, not {options.family!r}.")
        kind, name = FAMILIES[options.family], options.family
        if options.link not in (None, *kind.links):
            raise InputError(
                f"The {name} family has no link {options.link!r}. Use {listing(kind.links)}."
            )
        every = {argument for each in FAMILIES.values() for argument in each.takes}
        given = {a: x for a in (*every, "offset", "weights") if _is_given(x := getattr(options, a))}
        for argument in sorted(every & set(given) - set(kind.takes)):
            able = listing(n for n, each in FAMILIES.items() if argument in each.takes)
            if argument == "trials" and issubclass(kind, Poisson):
                raise InputError(NO_TRIALS)
            raise InputError(f"{argument}= does not go with the {name} family, only with {able}.")
        for pair in _CLASHES:
            if set(pair) <= set(given):
                raise InputError("{}= and {}= do not go together; choose one.".format(*pair))
        named = {role: given[role] for role in (*_NEEDED, *_OPTIONAL) if role in given}
        if wrong := [role for role, column in named.items() if not isinstance(column, str)]:
            raise InputError(f"{wrong[0]} must be the name of a column of data.")
        marks = None
        if "event" in given:
            named["event"], marks = outcomes.event_pair(given["event"])
        elif (
            issubclass(kind, Weibull)
            and options.event == ""
            and not {*given} & {"upper", "censored"}
        ):
            outcomes.event_pair(None)
        traits: dict[str, Any] = {"binary": "trials" not in given} if kind is Binomial else {}
        traits |= {"known_variances": True} if "residual_variance" in given else {}
        return cls(
            kind(options.link or kind.links[0], **traits),
            {role: columns.clean_name(column) for role, column in named.items()},
            marks,
            {name: given[name] for name in _LIMITS if name in given},
        )

    @property
    def needed(self) -> list[str]:
        return [column for role, column in self.columns.items() if role not in _OPTIONAL]

    @property
    def optional(self) -> list[str]:
        named = [column for role, column in self.columns.items() if role in _OPTIONAL]
        return named + outcomes.limit_columns(self.limits)

    def read(
        self, design: Design, categories: Any
    ) -> tuple["Response", Design, dict[str, np.ndarray]]:
        """The response with its levels, the design with the response as fitted, and all rows' entries."""
        table = {role: design.extra[column] for role, column in self.columns.items()}
        self._check_scales(design, table)
        if "residual_by" in table:
            strata = columns.categories(table["residual_by"]).cat.categories
            self = dataclasses.replace(self, strata=strata)
            if 2 * len(strata) > len(design.y):
                raise InputError(
                    f"residual_by needs a factor, and {self.columns['residual_by']} has "
                    f"{len(strata):,} values in {len(design.y):,} rows. Group them, or use weights=."
                )
        if isinstance(self.family, Ordinal):
            categories = outcomes.categories_in(design.y) if categories is None else categories
            self = dataclasses.replace(self, categories=categories)
            if not 2 <= len(categories) <= _MOST_CATEGORIES:
                raise InputError(
                    f"An ordinal response has 2 to {_MOST_CATEGORIES} categories, and "
                    f"{design.response} has {len(categories):,}."
                )
        entries = self._entries(design.y, table, fitted=True)
        entries |= {name: outcomes.limits(name, x, design) for name, x in self.limits.items()}
        y = entries[self.family.response]
        if "censored" in entries:
            y = entries[self.family.response] = np.clip(y, *entries["censored"])
        stale = missing_responses(design.y)
        remarks = [remark for remark in design.remarks if remark not in stale]
        design = dataclasses.replace(design, y=y, remarks=remarks + missing_responses(y))
        return self, design, entries

    def read_new(
        self, frame: "pd.DataFrame", y: np.ndarray, of_records: bool
    ) -> dict[str, np.ndarray]:
        """The entries of new rows, to which no limits apply. A mean needs fewer columns than a record."""
        needed = (
            "offset",
            *("trials", "exposure", "residual_variance", "residual_by") * of_records,
        )
        unread = {"residual_variance", "residual_by"} if not of_records else set()
        unread |= set() if self.family.precision_weights else {"weights"}
        named = {
            role: column
            for role, column in self.columns.items()
            if role in needed or (column in frame.columns and role not in unread)
        }
        table = new_columns(frame, list(named.values()))
        return self._entries(y, {role: table[column] for role, column in named.items()}, False)

    def places(self, design: Design) -> Places:
        """The names and labels, for messages, of the rows that have a response."""
        names = self.columns | {self.family.response: design.response}
        names |= {"width": self.columns.get("upper", "")}
        if "entry" in self.columns:
            names |= {"early": f"is before {names['entry']}", "truncated": names["entry"]}
        return Places(names, design.index[~np.isnan(design.y)])

    def _check_scales(self, design: Design, table: "Mapping[str, pd.Series]") -> None:
        for role in {"upper", "entry"} & set(table):
            if design.response not in design.table.columns:
                raise InputError(
                    f"{role}= must be on the scale of {design.response}. Put both in columns of the "
                    "table, and name the response's column in the formula."
                )
        if "offset" in table and self.family.link != "identity":
            offsets = columns.numeric(table["offset"])
            if (span := offsets.max() - offsets.min()) > _WIDEST_OFFSET and span < math.inf:
                raise InputError(
                    f"The offset {self.columns['offset']} spans {span:,.0f} on the scale of "
                    f"{self.family.scale}. Take its log, or give it as exposure=."
                )

    def _entries(
        self, y: np.ndarray, table: "Mapping[str, pd.Series]", fitted: bool
    ) -> dict[str, Any]:
        family, count = self.family, len(y)
        found = {
            role: columns.numeric(column).to_numpy()
            for role, column in table.items()
            if role not in ("event", "residual_by")
        }
        entries: dict[str, Any] = {}
        if isinstance(family, Weibull):
            entries["event"] = np.full(count, np.nan if "event" in self.columns else 1.0)
            if "event" in table:
                entries["event"] = outcomes.events(table["event"], self.marks, fitted, ~np.isnan(y))
        entry = np.nan_to_num(found.get("entry", np.zeros(count)))
        if "entry" in found:
            entries["truncated"] = np.stack([entry, np.full(count, math.inf)])
        if "upper" in found:
            event = entries["event"] if "event" in table else None
            lowest = entry if isinstance(family, Weibull) else None
            y, entries["width"] = outcomes.intervals(y, table["upper"], event, lowest)
        for role in CHECKS.keys() & found.keys():
            found[role] = checked(role, table[role], fitted and role in _OPTIONAL and np.isnan(y))
        if isinstance(family, Binomial | Poisson):
            entries["trials"] = found.get("trials", np.ones(count))
            found.setdefault("offset", np.zeros(count))
        if "offset" in found:
            entries["offset"] = found["offset"] + np.log(found.get("exposure", 1))
        if "weights" in found or "residual_variance" in found:
            entries["weights"] = found.get("weights", 1 / found.get("residual_variance", 1))
        if "residual_by" in table:
            coded = with_levels(table["residual_by"], self.strata)
            entries["stratum"] = coded.cat.codes.to_numpy(np.int32)
        return entries | {family.response: y}

    def constants(self) -> dict[str, Any]:
        """The entries that are the same for any records."""
        found: dict[str, Any] = {"family": self.family}
        found |= {} if self.categories is None else {"categories": outcomes.scores(self.categories)}
        return found | ({} if self.strata is None else {"strata": np.arange(len(self.strata))})

    def event_counts(self, data: Tree) -> list[str]:
        if not isinstance(self.family, Weibull) or ("width" in data and self.marks is None):
            return []
        repeats = self.family.repeats(data)
        meaning = f" ({self.columns['event']} = {self.marks})" if "event" in self.columns else ""
        events, others = repeats @ data["event"], repeats @ (1 - data["event"])
        return [f"{events:,.0f} events{meaning} and {others:,.0f} censored times."]

    def category_labels(self) -> list[str]:
        return list(ids.labels("categories", self.categories))


def checked(role: str, column: "pd.Series", unneeded: np.ndarray | bool = False) -> np.ndarray:
    """A tidy column as numbers. It may be blank where it is `unneeded`, and is 1 there."""
    values, (fine, fault) = columns.numeric(column).to_numpy(), CHECKS[role]
    values = np.where(unneeded & np.isnan(values), 1, values)
    columns.require(column.name, column.index, fine(values), fault)
    return values


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and not value)
