"""A table's time stamps as numbered intervals."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from fluxnets import timeaxis
from fluxnets.errors import UserError
from fluxnets.timeaxis import Step
from fluxnets.towers.columnmap import Time
from fluxnets.towers.columns import END, START
from fluxnets.towers.tables import Rows

YEARS = (1900, 2100)  # a stray year beyond these would stretch every array of the store
_DAY = np.timedelta64(1, "D")
_SUBDAILY: dict[int, Step] = {30: "30min", 60: "1h"}
_NOT_A_TIME = f"is not a date between {YEARS[0]} and {YEARS[1]}. Write stamps as YYYYMMDDHHMM or YYYY-MM-DD HH:MM."
_DATES = (
    *("%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y"),
    *("%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
    *("%Y%m%d", "%d%b%Y", "%d/%b/%Y", "%b %Y", "%B %Y", "%b-%Y", "%m/%Y", "%Y/%m"),
)
_END_OF_DAY = "[ T]24:00"
_TIME_OF_DAY = r"([01]?\d|2[0-3]):[0-5]?\d:[0-5]?\d(\.\d+)?|24:00:00(\.0+)?"
_ISO_MONTH = r"\d{4}-\d\d?"
_ISO_DAY = _ISO_MONTH + r"-\d\d?([ T]\d[\d:.]*)?"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def times_of(rows: Rows, time: Time) -> np.ndarray:
    """Each row's time as datetime64[s]."""
    times = parse(rows, time.stamp, time) if time.stamp else _from_parts(rows, time)
    if time.clock:
        clock = rows.text(time.clock).str.replace(r"^(\d{1,2}):?(\d\d)$", r"\1:\2:00", regex=True)
        clock = clock.where(clock.str.fullmatch(_TIME_OF_DAY))
        offsets = pd.to_timedelta(clock, errors="coerce").to_numpy("timedelta64[s]")
        if np.isnat(offsets).any():
            raise rows.fault(time.clock, np.isnat(offsets).argmax(), "is not a time of day. Write it as HH:MM.")
        times = times + offsets
    return times


def parse(rows: Rows, key: str, time: Time | None = None) -> np.ndarray:
    """A column of stamps as datetime64[s]. `time` may give their format and zone."""
    time = time or Time(stamp=key)
    kind = rows.data[key].type
    if pa.types.is_timestamp(kind) and (not kind.tz or time.utc):
        times = rows.data[key].cast(pa.timestamp(kind.unit)).to_pandas().dt.round("s").to_numpy("datetime64[s]")
    elif time.format:
        times = _in_form(rows.text(key), time.format)
    else:
        try:
            digits = None if pa.types.is_temporal(kind) else rows.data[key].cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            digits = None
        times = _from_text(rows, key, time.utc) if digits is None else _from_digits(digits)
    valid = (times >= np.datetime64(str(YEARS[0]))) & (times < np.datetime64(str(YEARS[1] + 1)))
    if not valid.all():
        complaint = (
            f"does not fit the map's time.format, {time.format}. Correct either." if time.format else _NOT_A_TIME
        )
        raise rows.fault(key, valid.argmin(), complaint)
    return times


def _from_parts(rows: Rows, time: Time) -> np.ndarray:
    def part(key: str, what: str, low: int, high: int | np.ndarray, *, whole: bool = True) -> np.ndarray:
        values = rows.numbers(key) if key else np.full(len(rows), low)
        if key and key == time.hour and not time.minute and np.median(values) >= 100:  # HHMM
            values = np.where(values % 100 < 60, values // 100 + values % 100 / 60, np.nan)
        valid = (values >= low) & (values <= high) & ((values % 1 == 0) | (not whole))
        if not valid.all():
            raise rows.fault(key, valid.argmin(), f"is not {what}. Correct it, or describe the time with --map.")
        return values.astype(np.int64) if whole else values

    years = part(time.year, f"a year between {YEARS[0]} and {YEARS[1]}", *YEARS)
    months = ((years - 1970) * 12 + part(time.month, "a month", 1, 12) - 1).astype("datetime64[M]")
    starts = months.astype("datetime64[D]")
    if time.day_of_year:
        days = part(time.day_of_year, "a whole day of the year", 1, 367)  # the year's last interval ends in the next
    else:
        days = part(time.day, "a day of its month", 1, ((months + 1).astype("datetime64[D]") - starts) // _DAY)
    minutes = 60 * part(time.hour, "an hour", 0, 24, whole=False) + part(time.minute, "a minute", 0, 59)
    return (starts + (days - 1)).astype("datetime64[s]") + np.round(60 * minutes).astype(np.int64)


def _from_digits(digits: np.ndarray) -> np.ndarray:
    """YYYYMM, YYYYMMDD, YYYYMMDDHHMM or YYYYMMDDHHMMSS; NaT where that is no date."""
    digits = np.where((digits > 0) & (digits < 1e14) & (digits == np.floor(digits)), digits, 0).astype(np.int64)
    width = len(str(np.sort(digits)[len(digits) // 2]))
    if width not in (6, 8, 12, 14):
        return np.full(len(digits), "NaT", "datetime64[s]")
    rest = digits * 10 ** (14 - width) + (10**6 if width == 6 else 0)
    parts = []
    for _ in range(5):
        rest, part = np.divmod(rest, 100)
        parts.append(part)
    second, minute, hour, day, month = parts
    months = ((rest - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    seconds = hour * 3600 + minute * 60 + second
    real = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months) & (minute < 60) & (seconds <= 86400)
    return np.where(real, days.astype("datetime64[s]") + seconds, np.datetime64("NaT", "s"))


def _from_text(rows: Rows, key: str, utc: bool) -> np.ndarray:
    text = rows.text(key).str.replace("[ \u00a0\u202f]+", " ", regex=True)
    text = text.str.replace(r" ?(Z|UTC|\+00:?00)$", "", regex=True) if utc else text
    if (zoned := text.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|UTC|[+-]\d\d:?(?:\d\d)?)$")).any():
        raise rows.fault(
            key, zoned.argmax(), "names a time zone. Give local standard time, or set time.utc with --map."
        )
    day_ends = text.str.contains(_END_OF_DAY).to_numpy(bool)
    return _spelt(rows, key, text.str.replace(_END_OF_DAY, " 00:00", regex=True)) + day_ends * _DAY


def _spelt(rows: Rows, key: str, text: pd.Series) -> np.ndarray:
    sample = text.iloc[len(text) // 2]
    if sample.isdigit():
        return _from_digits(pd.to_numeric(text, errors="coerce").to_numpy(np.float64, na_value=np.nan))
    if re.match(r"\d{4}-\d", sample):
        shape = _ISO_MONTH if re.fullmatch(_ISO_MONTH, sample) else _ISO_DAY  # pandas would complete a cut stamp
        return _in_form(text.where(text.str.fullmatch(shape), ""), "ISO8601")
    readings = [np.full(len(text), "NaT", "datetime64[s]")]
    for date in _DATES:
        for clock in _CLOCKS:
            if not np.isnat(_in_form(pd.Series([sample]), date + clock)[0]):
                times = _in_form(text, date + clock)
                readings.append(np.where(np.isnat(times), _in_form(text, date), times))  # midnight may lack its clock
    readings.sort(key=lambda times: np.isnat(times).sum())
    for other in readings[1:]:
        if not np.isnat(other).any() and (differs := other != readings[0]).any():
            raise rows.fault(key, differs.argmax(), "may be day first or month first. Write dates as YYYY-MM-DD.")
    return readings[0]


def _in_form(text: pd.Series, form: str) -> np.ndarray:
    text = text.mask(text.isin(("now", "today")), "")  # pandas reads these in any format
    return pd.to_datetime(text, format=form, errors="coerce", utc=True).dt.tz_localize(None).to_numpy("datetime64[s]")


def step_of_dates(rows: Rows, time: Time, times: np.ndarray) -> Step | None:
    """The step of a table that has at most one stamp a day; None if it has more."""
    first = rows.take(np.arange(1)).text(time.keys[0]).iloc[0]
    if (time.month and not time.day) or (re.fullmatch(r"\d{4}-?\d\d", first) and not time.format):
        return "1MS"
    gaps = np.diff(times)
    times = times if (gaps > np.timedelta64(0)).all() else np.unique(times)
    days = times.astype("datetime64[D]")
    if (np.diff(days) < _DAY).any() or (np.diff(times) < _DAY.astype("timedelta64[h]") / 2).any():
        return None
    gaps = np.diff(days) // _DAY
    months = days.astype("datetime64[M]")
    into, left = (days - months) // _DAY, ((months + 1).astype("datetime64[D]") - days) // _DAY
    if len(gaps) and gaps.min() <= 31 and ((into == 0).all() or (left == 1).all() or (abs(into - 14) <= 1).all()):
        return "1MS" if gaps.min() >= 28 else "1D"
    composites: tuple[Step, ...] = ("16D", "8D")
    for step in composites:
        index = timeaxis.index_of(days, step)
        if len(gaps) and np.diff(index).min() == 1 and (timeaxis.start_of(index, step) == days).all():
            return step
    return "1D"


def intervals(rows: Rows, time: Time, times: np.ndarray, step: Step | None) -> tuple[Step, np.ndarray, list[str]]:
    """The step of one site's rows, the number of each row's interval, and notes. `step` is from `step_of_dates`."""
    key, name = time.keys[-1], rows.table.file.label
    notes: list[str] = []
    gaps = np.diff(times).astype(np.int64)
    if (gaps <= 0).any():
        row = int((gaps <= 0).argmax()) + 1
        if "E+" in rows.text(key).iloc[row].upper():
            raise rows.fault(key, row, "was rounded by a spreadsheet. Use the original file.")
        if gaps[row - 1] == 0:
            raise rows.fault(key, row, "repeats the stamp before it. Keep one row per interval.")
        raise rows.fault(key, row, "is earlier than the stamp before it. Sort the rows by time.")
    lengths = (
        (parse(rows, END, time) - times).astype(np.int64) if key == START and END in rows.data.column_names else None
    )
    if step and (lengths is None or not 0 < lengths[0] < 86340):
        if time.marks == "end":
            raise UserError(f"{name} has only the ends of its days or months. Give their starts, as {START}.")
        index = timeaxis.index_of(times, step)
        if (again := np.diff(index) == 0).any():
            raise rows.fault(
                key, again.argmax() + 1, f"lies in the same {step} step as the row before it. Give every date in full."
            )
        return step, index, notes
    seconds = np.sort(gaps if lengths is None else lengths)
    minutes = (seconds[len(seconds) // 2] if lengths is not None else seconds[0]) / 60 if len(seconds) else 0
    if minutes not in _SUBDAILY:
        length = f"{minutes * 60:g} seconds" if 0 < minutes < 1 else f"{minutes:g} minutes"
        raise UserError(f"{name} has steps of {length}. Average it to 30 minutes, hours or days.")
    step = _SUBDAILY[int(minutes)]
    if lengths is not None and (odd := lengths != minutes * 60).any():
        raise rows.fault(END, odd.argmax(), f"is not {minutes:g} minutes after its start. Keep one step to a file.")
    index = timeaxis.index_of(times, step)
    if (astray := timeaxis.start_of(index, step) != times).any():
        raise rows.fault(key, astray.argmax(), f"does not lie on the clock's {step} marks. Correct the stamps.")
    if not time.marks:
        if times[-1] == times[-1].astype("datetime64[D]") and times[0] != times[0].astype("datetime64[D]"):
            raise UserError(
                f"{name} ends at midnight, so {key} may mark interval ends. "
                f"Rename it {END} or {START}, or set time.marks with --map."
            )
        notes.append(f"{key} taken as the start of each interval")
    return step, index - (time.marks == "end"), notes
