"""Humidity, radiation, evaporation, vegetation indices and the sun, computed the same way for towers and grid cells.

Temperatures (`celsius`, `dew_point`) are in °C, vapour pressure deficits (`vpd`) in hPa, air pressures in kPa, and
radiation and heat fluxes in W/m². Arrays may have any shapes that broadcast, unless a function says otherwise.
FAO-56 is Allen et al. (1998).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fluxnets.domain.periods import ratio
from fluxnets.domain.variables import ET_PER_LE, GRAVITY, LATENT_HEAT, NEVER_NEGATIVE
from fluxnets.runtime.jit import compiled

SOLAR_CONSTANT = 1361.0  # W/m² (Kopp and Lean 2011)
PHOTONS_PER_JOULE = 2.04  # µmol of photosynthetic photons in a joule of sunlight; towers differ by up to a tenth
LAPSE_RATE = 0.0065  # K/m, of the standard atmosphere
_DRY_AIR = 287.05  # J/kg/K, the gas constant
_KELVIN = 273.15
_STEFAN_BOLTZMANN = 5.670374e-8
_EMISSIVITY = 0.98
_HEAT_CAPACITY = 1013.0  # J/kg/K, of moist air
_LEAST_WIND = 0.5  # m/s; FAO-56's allowance for the mixing that buoyancy keeps up in calm air
_J2000 = 262980.0  # noon on 1 January 2000, in hours since 1970
_TURN = 2 * math.pi


def keep_physical(fluxes: Any, targets: Sequence[str]) -> None:
    """Raise to zero, in place, the negative values of those `targets` that cannot be negative. NaN stays NaN.

    `fluxes` is an array or a tensor `(..., target)`. Every prediction and every interval passes through here.
    """
    for column, target in enumerate(targets):
        if target in NEVER_NEGATIVE:
            values = fluxes[..., column]
            if isinstance(values, np.ndarray):
                values.clip(0, np.inf, out=values)
            else:
                values.clamp_(min=0)


def saturation_vapour_pressure(celsius: np.ndarray) -> np.ndarray:
    """In hPa, over water (Magnus form; Alduchov and Eskridge 1996). It takes tensors too."""
    power = 17.625 * celsius / (celsius + 243.04)
    return 6.1094 * (power.exp() if hasattr(power, "exp") else np.exp(power))


def vpd_from_humidity(celsius: np.ndarray, percent: np.ndarray) -> np.ndarray:
    """Vapour pressure deficit in hPa from the relative humidity in `percent`."""
    return saturation_vapour_pressure(celsius) * np.maximum(1 - percent / 100, 0)


def vpd_from_dew_point(celsius: np.ndarray, dew_point: np.ndarray) -> np.ndarray:
    """Vapour pressure deficit in hPa from the dew point in °C."""
    return np.maximum(saturation_vapour_pressure(celsius) - saturation_vapour_pressure(dew_point), 0)


def relative_humidity(celsius: np.ndarray, vpd: np.ndarray) -> np.ndarray:
    """Relative humidity in %, from 0 to 100."""
    return (100 - 100 * vpd / saturation_vapour_pressure(celsius)).clip(0, 100)


def specific_humidity(celsius: np.ndarray, vpd: np.ndarray, kilopascals: np.ndarray) -> np.ndarray:
    """Specific humidity in kg/kg, at an air pressure in `kilopascals`."""
    vapour = (saturation_vapour_pressure(celsius) - vpd).clip(min=0)
    return 0.622 * vapour / (10 * kilopascals - 0.378 * vapour)


def vapour_pressure(specific: np.ndarray, kilopascals: np.ndarray) -> np.ndarray:
    """In hPa, from the `specific` humidity in kg/kg at an air pressure in `kilopascals`."""
    return 10 * kilopascals * specific / (0.622 + 0.378 * specific)


def temperature_above(celsius: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """The air temperature over ground that is `rise` metres higher."""
    return celsius - LAPSE_RATE * rise


def vpd_above(vpd: np.ndarray, celsius: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """The deficit `rise` metres above air of `vpd` and `celsius`, at equal relative humidity (Cosgrove et al. 2003)."""
    return vpd * (saturation_vapour_pressure(temperature_above(celsius, rise)) / saturation_vapour_pressure(celsius))


def pressure_above(pressure: np.ndarray, celsius: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """The air pressure `rise` metres above air of `pressure` and `celsius`, by the hypsometric equation."""
    mean_kelvin = temperature_above(celsius, rise / 2) + _KELVIN
    return pressure * np.exp(-GRAVITY * rise / (_DRY_AIR * mean_kelvin))


def standard_pressure(elevation: np.ndarray) -> np.ndarray:
    """The usual air pressure in kPa at an `elevation` in m, from FAO-56's 101.3 kPa and 20 °C at sea level."""
    return pressure_above(np.asarray(101.3, np.float32), np.asarray(20, np.float32), elevation)


def photon_flux(shortwave: np.ndarray) -> np.ndarray:
    """Photosynthetically active radiation in µmol/m²/s, from sunlight in W/m²."""
    return shortwave * PHOTONS_PER_JOULE


def incoming_longwave(celsius: np.ndarray, vpd: np.ndarray) -> np.ndarray:
    """Incoming longwave radiation under any sky, by the regression of Abramowitz et al. (2012)."""
    pascals = 100 * (saturation_vapour_pressure(celsius) - vpd).clip(min=0)
    return 0.031 * pascals + 2.84 * (celsius + _KELVIN) - 522.5


def net_radiation(shortwave: np.ndarray, longwave: np.ndarray, celsius: np.ndarray, albedo: float) -> np.ndarray:
    """Net radiation from the incoming `shortwave` and `longwave`, for a surface at the temperature of the air."""
    emitted = _STEFAN_BOLTZMANN * (celsius + _KELVIN) ** 4
    return (1 - albedo) * shortwave.clip(min=0) + _EMISSIVITY * (longwave - emitted)


def ground_heat(net: np.ndarray) -> np.ndarray:
    """The ground heat flux under grass from `net` radiation, for steps within a day (FAO-56). A day's is about zero."""
    return np.where(net > 0, 0.1 * net, 0.5 * net)


def makkink(celsius: np.ndarray, shortwave: np.ndarray) -> np.ndarray:
    """Potential evaporation in mm/h (de Bruin 1987). Δ / (Δ + γ) is nearly linear in temperature, and taken so."""
    return 0.65 * ET_PER_LE * (0.4 + 0.0145 * celsius).clip(0.05, 0.95) * shortwave.clip(min=0)


def penman_monteith(
    energy: np.ndarray, celsius: np.ndarray, vpd: np.ndarray, wind: np.ndarray, pressure: np.ndarray, resistance: float
) -> np.ndarray:
    """The latent heat flux of FAO-56's reference grass, 12 cm tall, in W/m².

    Args:
        energy: Net radiation less the ground heat flux, in W/m².
        celsius: Air temperature.
        vpd: Vapour pressure deficit in hPa.
        wind: Wind speed in m/s, taken as that at 2 m.
        pressure: Air pressure in kPa.
        resistance: Surface resistance in s/m.
    """
    slope = 4283.6 * saturation_vapour_pressure(celsius) / (celsius + 243.04) ** 2  # hPa/K
    psychrometric = 10 * pressure * _HEAT_CAPACITY / (0.622 * LATENT_HEAT)  # hPa/K
    density = 1000 * pressure / (287 * 1.01 * (celsius + _KELVIN))  # kg/m³
    conductance = wind.clip(min=_LEAST_WIND) / 208  # m/s
    drying = density * _HEAT_CAPACITY * vpd.clip(min=0) * conductance
    return (slope * energy + drying) / (slope + psychrometric * (1 + resistance * conductance))


def evaporative_fraction(latent: np.ndarray, sensible: np.ndarray) -> np.ndarray:
    """LE / (LE + H), from 0 to 1: a downward flux counts as none."""
    upward = latent.clip(min=0)
    return upward / (upward + sensible.clip(min=0)).clip(min=1e-3)


def evi(red: np.ndarray, nir: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """The enhanced vegetation index (Huete et al. 2002) from reflectances between 0 and 1."""
    return ratio(2.5 * (nir - red), nir + 6 * red - 7.5 * blue + 1)


def normalised_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(a − b) / (a + b): NDVI from near infrared and red, the water indices from near and shortwave infrared."""
    return ratio(a - b, a + b)


#: Each index's function, and the bands that it takes. RED, NIR, BLUE, SWIR2 and SWIR3 are MODIS's 1, 2, 3, 6 and 7.
INDICES: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...]]] = {
    "EVI": (evi, ("RED", "NIR", "BLUE")),
    "NDVI": (normalised_difference, ("NIR", "RED")),
    "NDWI": (normalised_difference, ("NIR", "SWIR3")),
    "LSWI": (normalised_difference, ("NIR", "SWIR2")),
}


def potential_radiation(utc_hours: np.ndarray, lat: np.ndarray | float, lon: np.ndarray | float) -> np.ndarray:
    """Top-of-atmosphere shortwave on a level surface, averaged over each interval.

    Args:
        utc_hours: `(time + 1,)`, the bounds of the intervals in hours since 1970 (see `timeaxis.to_hours`).
        lat: `(place,)` or one latitude, in degrees.
        lon: The longitudes, likewise.

    Returns:
        `(time, place)` float32, in W/m².
    """
    lat, lon = (np.radians(np.atleast_1d(degrees).astype(np.float64)) for degrees in (lat, lon))
    bounds = np.asarray(utc_hours, dtype=np.float64)
    if (np.diff(bounds) % 24 == 0).all():  # in whole days the sun goes right round, so longitude does not matter
        parallels, parallel_of = np.unique(lat, return_inverse=True)
        return _potential_radiation(bounds, parallels, np.zeros(len(parallels))).take(parallel_of, axis=1)
    return _potential_radiation(bounds, lat, lon)


@compiled
def sun_position(utc_hours: float) -> tuple[float, float, float]:
    """The sun's declination and hour angle at Greenwich in radians, and its irradiance, at `utc_hours` since 1970.

    These are the Astronomical Almanac's low-precision formulae, which hold to 0.01° from 1950 to 2050.
    """
    days = (utc_hours - _J2000) / 24
    anomaly = math.radians(357.528 + 0.9856003 * days)
    mean_longitude = math.radians(280.460 + 0.9856474 * days)
    longitude = mean_longitude + math.radians(1.915 * math.sin(anomaly) + 0.020 * math.sin(2 * anomaly))
    obliquity = math.radians(23.439 - 4e-7 * days)
    ascension = math.atan2(math.cos(obliquity) * math.sin(longitude), math.cos(longitude))
    distance = 1.00014 - 0.01671 * math.cos(anomaly) - 0.00014 * math.cos(2 * anomaly)
    hour_angle = (_TURN * days + mean_longitude - ascension) % _TURN
    return math.asin(math.sin(obliquity) * math.sin(longitude)), hour_angle, SOLAR_CONSTANT / distance**2


@compiled
def sun_positions(utc_hours: np.ndarray) -> np.ndarray:
    """The three terms of `sun_position`, `(time, 3)`, at each of `utc_hours` `(time,)`."""
    positions = np.empty((len(utc_hours), 3))
    for t in range(len(utc_hours)):
        positions[t, 0], positions[t, 1], positions[t, 2] = sun_position(utc_hours[t])
    return positions


@compiled
def _daylight_integral(a: float, b: float, start: float, stop: float) -> float:
    """The integral of max(0, a + b cos ω) over the hour angle ω, from `start` to `stop` in radians."""
    sunset = math.acos(min(1.0, max(-1.0, -a / max(b, 1e-12))))
    total = 0.0
    for turn in range(math.floor(start / _TURN + 0.5), math.floor(stop / _TURN + 0.5) + 1):
        rise, end = max(start - turn * _TURN, -sunset), min(stop - turn * _TURN, sunset)
        if end > rise:
            total += a * (end - rise) + b * (math.sin(end) - math.sin(rise))
    return total


@compiled
def _potential_radiation(bounds: np.ndarray, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """The sine of the sun's elevation is a + b cos ω at the local hour angle ω. It is integrated where positive."""
    out = np.zeros((len(bounds) - 1, len(lat)), np.float32)
    sin_lat, cos_lat, sin_lon, cos_lon = np.sin(lat), np.cos(lat), np.sin(lon), np.cos(lon)
    for t in range(len(out)):
        parts = math.ceil((bounds[t + 1] - bounds[t]) / 24)  # the sun's position is held for a day at most
        hours = (bounds[t + 1] - bounds[t]) / parts
        width = hours / 24 * _TURN  # of a part, as an hour angle
        for part in range(parts):
            declination, middle, irradiance = sun_position(bounds[t] + (part + 0.5) * hours)
            start, stop = middle - width / 2, middle + width / 2
            sin_dec, cos_dec = math.sin(declination), math.cos(declination)
            sin_start, cos_start, sin_stop, cos_stop = math.sin(start), math.cos(start), math.sin(stop), math.cos(stop)
            scale = irradiance / (width * parts)
            for i in range(len(lat)):
                a, b = sin_lat[i] * sin_dec, cos_lat[i] * cos_dec
                # sin ω and the sine of the elevation at the start (0) and the stop (1), by the addition formulae.
                sin0 = sin_start * cos_lon[i] + cos_start * sin_lon[i]
                sin1 = sin_stop * cos_lon[i] + cos_stop * sin_lon[i]
                height0 = a + b * (cos_start * cos_lon[i] - sin_start * sin_lon[i])
                height1 = a + b * (cos_stop * cos_lon[i] - sin_stop * sin_lon[i])
                # Most hours hold no noon, midnight, sunrise or sunset, and need no trigonometry of their own.
                if hours > 6 or sin0 * sin1 <= 0 or height0 * height1 <= 0:
                    out[t, i] += scale * max(0.0, _daylight_integral(a, b, start + lon[i], stop + lon[i]))
                elif height0 > 0:
                    out[t, i] += scale * (a * width + b * (sin1 - sin0))
    return out
