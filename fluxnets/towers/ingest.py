"""Tower files into a tower store: find the sources, then read, check and aggregate each site, then write."""

import logging
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fluxnets import __version__, progress, storage, tasks, timeaxis
from fluxnets.errors import UserError, listing
from fluxnets.storage import Paths, as_paths
from fluxnets.timeaxis import Step
from fluxnets.towers import additions, columnmap, derive, era5, sources, timezones, writer
from fluxnets.towers.assemble import assemble, has_flux
from fluxnets.towers.record import NotTowerData, Reading
from fluxnets.towers.store import TowerStore
from fluxnets.variables import describe

log = logging.getLogger(__name__)
_MOST_WORKERS = 8  # each holds one site's tables in memory


@dataclass(frozen=True)
class _Outcome:
    site: str
    status: str
    reason: str = ""
    notes: Sequence[str] = ()
    entry: writer.Entry | None = None
    simulated: bool = False
    #: The files of a kept site that could not be read.
    unread: list["_Outcome"] = field(default_factory=list)


def ingest(
    paths: Paths, out: str | Path, *, step: str = "1h", column_map: Paths | None = None, workers: int | None = None
) -> pd.DataFrame:
    """Read tower downloads, site metadata and covariates from files or folders into the store `out`.

    `column_map` is a YAML file, or several, that describes tables of no known format. Sites already in `out` stay;
    covariates and other years are added to them, and one whose inputs have changed is replaced, unless that would
    lose data. `workers` sites are read at once.

    Returns a row for each site, and for each file that was not read (named under `site`): `status` (kept, failed
    check, refused or skipped), `start` and `end` of the record, `reason` and `notes`. Raises `UserError` if no site
    can be stored.
    """
    out, store_step = storage.as_path(out), timeaxis.as_step(step)
    maps = [columnmap.load(path) for path in as_paths(column_map or [])]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with storage.lock(out), tempfile.TemporaryDirectory(prefix="fluxnets-") as unpacked:
            store = _existing(out, store_step)
            places = {str(site): dict(row) for site, row in store.sites[["lat", "lon"]].iterrows()} if store else {}
            found = sources.survey(as_paths(paths), maps, Path(unpacked), places)
            outcomes = _update(found, store, out, store_step, workers or min(tasks.cpu_count(), _MOST_WORKERS))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Check the path, permissions and free space.") from error
    return pd.DataFrame(map(_row, outcomes))


def _update(found: sources.Survey, store: TowerStore | None, out: Path, step: Step, workers: int) -> list[_Outcome]:
    stored = writer.stored_entries(store) if store else {}
    with (
        writer.staging(out) as scratch,
        ThreadPoolExecutor(workers) as pool,
    ):
        sites = sorted(found.sources)

        def prepare(number: int) -> _Outcome:
            site, path = sites[number], scratch / str(number)
            try:
                if site in stored and _are_covariates(found.sources[site], stored[site]):
                    return _add_covariates(site, found.sources[site], stored[site], path)
                return _prepare(site, found, step, stored.get(site), path)
            except UserError as error:
                return _Outcome(
                    site, sources.status_of(error), str(error), ["its earlier record stays"] if site in stored else []
                )

        outcomes = list(progress.track(pool.map(prepare, range(len(sites))), "Reading sites", len(sites)))
        unread = [_Outcome(file.label, status, reason) for file, status, reason in found.passed_over]
        outcomes[:0] = unread + [file for outcome in outcomes for file in outcome.unread]
        kept = {outcome.site: outcome.entry for outcome in outcomes if outcome.entry}
        if not kept:
            raise UserError(_why_nothing(outcomes))
        kinds = dict.fromkeys(stored, bool(store and store.simulated))
        simulated = _one_kind(kinds | {outcome.site: outcome.simulated for outcome in outcomes if outcome.entry})
        if fresh := [site for site, entry in kept.items() if entry is not stored.get(site)]:
            writer.write(stored | kept, out, step, pool, simulated=simulated)
    log.info("%s holds %d sites at %s, %d of them read now", out, len(stored | kept), step, len(fresh))
    return outcomes


def _existing(out: Path, step: Step) -> TowerStore | None:
    storage.recover(out)
    storage.check_replaceable(out, "towers")
    store = None if storage.is_vacant(out) else TowerStore(out)
    if store and store.step != step:
        raise UserError(f"{out} has steps of {store.step}, not {step}. Use --step {store.step}, or another --out.")
    return store


def _prepare(site: str, found: sources.Survey, step: Step, stored: writer.Entry | None, scratch: Path) -> _Outcome:
    own = found.sources[site]
    files = listing(source.file.label for source in own)
    with sources.blaming(files):
        # Without fluxes the files may be mere covariates, for which missing coordinates are no fault.
        early = None if any(source.has_flux for source in own) else _read(own)
        if early and not assemble(early[0], step):
            raise NotTowerData(f"No fluxes, nor weather at {step} or finer, in {files}. Add the tower's table.")
        facts, notes = found.site_tables.facts(site, [source.file.label for source in own])
        simulated = bool(facts.pop("simulated", 0))
        inputs = [(source.file.digest, source.column_map) for source in own]
        fingerprint = storage.fingerprint(__version__, step, facts, simulated, inputs)
        if stored and stored.facts.get("fingerprint") == fingerprint:
            return _stored(site, stored, ["already in the store"], simulated, [])
        readings, unread = early or _read(own)
        facts, guessed = timezones.with_offset(site, facts, readings, step)
        readings = [timezones.to_standard_time(reading, facts["utc_offset"]) for reading in readings]
        if not (record := assemble(readings, step)):
            raise UserError(f"Every flux of {site} is missing in {files}. Check the download.")
        record = timezones.checked(record, readings, facts)
    notes += guessed + record.notes
    if stored and isinstance(store := stored.origin, TowerStore):
        first, stop = store.record(site)
        if (record.first >= stop or record.stop <= first) and facts["utc_offset"] == stored.facts["utc_offset"]:
            record, facts = additions.joined(store, site, record)[0], stored.facts | facts
            notes.append("joined to its stored years")
        else:
            additions.refuse_loss(store, site, record)
            notes.append("replaces its earlier record")
    facts["fingerprint"] = "" if unread else fingerprint  # so that the next run names those files again
    return _stored(site, writer.stage(record, facts, step, scratch), notes, simulated, unread)


def _are_covariates(own: list[sources.Source], stored: writer.Entry) -> bool:
    had_flux = any(describe(name).kind == "flux" for name in stored.variables)
    return had_flux and not any(source.has_flux for source in own)


def _add_covariates(site: str, own: list[sources.Source], stored: writer.Entry, scratch: Path) -> _Outcome:
    store, files = stored.origin, listing(source.file.label for source in own)
    assert isinstance(store, TowerStore)
    with sources.blaming(files):
        readings, unread = _read(own)
        readings = [timezones.to_standard_time(reading, stored.facts["utc_offset"]) for reading in readings]
        if not (record := assemble(readings, store.step, store.record(site))):
            raise NotTowerData(f"Nothing in {files} falls within the stored record of {site}. Check the years.")
        record, changed = additions.joined(store, site, timezones.checked(record, readings, stored.facts))
    facts = stored.facts | ({"fingerprint": ""} if changed else {})  # its earlier files no longer give these values
    return _stored(site, writer.stage(record, facts, store.step, scratch), record.notes, store.simulated, unread)


def _read(own: list[sources.Source]) -> tuple[list[Reading], list[_Outcome]]:
    """A site's readings, and its files that failed. These cost the site only if it is left without its fluxes."""
    readings, failed = [], []
    for source in own:
        try:
            with sources.blaming(source.file.label):
                readings.append(source.read())
        except UserError as error:
            failed.append((source, error))
    vital = [error for source, error in failed if source.has_flux and not any(map(has_flux, readings))]
    if vital or not readings:
        raise vital[0] if vital else failed[0][1]
    unread = [_Outcome(source.file.label, sources.status_of(error), str(error)) for source, error in failed]
    return derive.with_derived(era5.joined(readings)), unread


def _stored(site: str, entry: writer.Entry, notes: list[str], simulated: bool, unread: list[_Outcome]) -> _Outcome:
    problem = entry.facts.get("problem", "")
    return _Outcome(site, "failed check" if problem else "kept", problem, notes, entry, simulated, unread)


def _one_kind(simulated: dict[str, bool]) -> bool:
    """Whether the store is simulated."""
    made_up, real = ([site for site, value in simulated.items() if value is kind] for kind in (True, False))
    if made_up and real:
        raise UserError(
            f"Simulated sites ({listing(made_up, 3)}) and real ones ({listing(real, 3)}) cannot share a store. "
            "Ingest each kind to its own --out."
        )
    return bool(made_up)


def _why_nothing(outcomes: list[_Outcome]) -> str:
    # Refused files come first: an unreadable site table is why every site lacks its coordinates.
    ranked = sorted(outcomes, key=lambda outcome: outcome.status != "refused")
    reasons = list(dict.fromkeys(outcome.reason for outcome in ranked))
    if not reasons:
        return "No tower data was found, at most site metadata. Add the downloads or tables that hold the fluxes."
    rest = [f"... and {len(reasons) - 5} more."] if len(reasons) > 5 else []
    return "\n  ".join(["No site could be ingested.", *reasons[:5], *rest])


def _row(outcome: _Outcome) -> dict[str, str]:
    start = end = ""
    if outcome.entry:
        start = f"{pd.Timestamp(outcome.entry.facts['record_start']):%Y-%m-%d}"
        end = f"{pd.Timestamp(outcome.entry.facts['record_end']) - pd.Timedelta(seconds=1):%Y-%m-%d}"
    notes = "; ".join(outcome.notes)
    return {
        "site": outcome.site,
        "status": outcome.status,
        "start": start,
        "end": end,
        "reason": outcome.reason,
        "notes": notes,
    }
