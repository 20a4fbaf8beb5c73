"""The user's price file: what a GPU costs per hour, in any one currency."""

import re
import reprlib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, check_count, check_version
from gpucast.forecast.request import Request
from gpucast.hardware.catalogue import find_device
from gpucast.hardware.device import Device
from gpucast.hardware.nodes import known_instance
from gpucast.io.settings import SETTINGS_SUFFIXES, check_keys, read_settings
from gpucast.io.tables import read_table
from gpucast.io.text import column_name
from gpucast.workload import MAX_GPUS

PRICES_VERSION = 1
_LEAST_PRICE, _MOST_PRICE = 1e-9, 1e12  # wide enough for any currency, and no cost overflows
_PRICE, _PRICE_OF_ONE = "price_per_hour", "price_per_gpu_hour"
_COLUMNS = ("gpu", _PRICE, _PRICE_OF_ONE, "gpus", "version")
_OTHER_NAMES = {
    **dict.fromkeys(("name", "device", "gpu_name", "gpu_type", "gpu_model"), "gpu"),
    **dict.fromkeys(("gpu_count", "num_gpus", "number_of_gpus"), "gpus"),
}
_IGNORED = ("note", "comment", "remark", "date", "provider", "instance", "region")
_CURRENCIES = {"usd": "$", "eur": "€", "gbp": "£", "jpy": "¥", "cny": "¥", "inr": "₹"}
_CURRENCIES |= {code: code.upper() for code in ("aud", "brl", "cad", "chf", "dkk", "krw", "nok", "pln", "sek")}
_HOUR_WORDS = ("hour", "hourly", "hr", "h")
_PRICE_WORDS = {"price", "cost", "rate", "per", "in", "us", "gpu", *_HOUR_WORDS, *_CURRENCIES}
_PER_HOUR = re.compile(rf"\s*(/|per )\s*({'|'.join(_HOUR_WORDS)})$")
_MACHINE_GPUS = {3, 6, 72, *(2**power for power in range(18))}


def read_prices(prices: str | Path | Mapping[str, float], devices: Sequence[Device]) -> dict[str, float]:
    """One GPU's price per hour, by its name. The price of an instance type is that of the whole instance.

    Args:
        prices: A table, a settings file, or a dict from names to prices.
        devices: Those asked about, which spec files may have named.
    """
    if isinstance(prices, Mapping):
        entries = _from_settings(prices, "prices")
    elif not isinstance(prices, str | Path):
        raise GpucastError(f"prices must be a file, or a dict from GPU names to prices, not {prices!r}.")
    elif str(prices).lower().endswith(SETTINGS_SUFFIXES):
        entries = _from_settings(read_settings(prices), str(prices))
    else:
        entries = _from_table(prices)
    asked = {device.name.casefold(): device for device in devices} | {device.name: device for device in devices}
    found: dict[str, float] = {}
    as_written: dict[str, float] = {}
    for where, name, price in entries:
        try:
            device = asked.get(name) or asked.get(name.casefold()) or find_device(name)
        except GpucastError as error:
            raise GpucastError(f"{where}: {error}") from None
        if isinstance(price, bool) or not isinstance(price, int | float) or not _LEAST_PRICE <= price <= _MOST_PRICE:
            raise GpucastError(
                f"{where}: the price of {name} must be a number above 0, "
                f"from {_LEAST_PRICE:g} to {_MOST_PRICE:g}, not {reprlib.repr(price)}."
            )
        as_written[name.casefold()] = float(price)
        instance = known_instance(name)
        key = str(instance.node.instance) if instance else device.name
        if found.setdefault(key, float(price)) != price:
            raise GpucastError(f"{where}: the {key} has two prices, {found[key]:g} and {price:g}.")
    if not found:
        raise GpucastError(f"There is no price in {prices}.")
    # The name in an edited spec file stands for that device, unless the catalogue's GPU is asked about too.
    for device in devices:
        if device.given_name not in asked and device.given_name.casefold() in as_written:
            found.setdefault(device.name, as_written[device.given_name.casefold()])
    return found


def price_per_hour(prices: Mapping[str, float], request: Request) -> float | None:
    """Of all the request's GPUs. An instance that has a price of its own is rented whole."""
    gpus = request.workload.gpus
    if request.node.instance and request.node.instance in prices:
        return prices[request.node.instance] * -(-gpus // request.node.gpus)
    return prices[request.device.name] * gpus if request.device.name in prices else None


def _from_settings(settings: Mapping[str, Any], where: str) -> Iterator[tuple[str, str, Any]]:
    check_version(settings.get("version"), PRICES_VERSION, where)
    return ((where, str(name), price) for name, price in settings.items() if name != "version")


def _from_table(path: str | Path) -> Iterator[tuple[str, str, Any]]:
    currencies: set[str] = set()
    for row in read_table(path, "gpu", (_PRICE, _PRICE_OF_ONE), name_of=_column_name, is_stray=_is_stray):
        check_keys((name for name in row.cells if not name.startswith(_IGNORED)), _COLUMNS, path)
        column = _PRICE_OF_ONE if _PRICE_OF_ONE in row.cells else _PRICE
        amount, currency = _amount_and_currency(row.text(column))
        currencies |= currency
        if len(currencies) > 1:
            raise GpucastError(f"{row.where}: the prices mix {' and '.join(sorted(currencies))}. Use one currency.")
        price, gpus = replace(row, cells=row.cells | {column: amount}).number(column), row.count("gpus")
        check_version(row.count("version"), PRICES_VERSION, row.where)
        if gpus is not None:
            check_count(f"{row.where}: gpus, the number that the price is for,", gpus, MAX_GPUS)
        if price is not None:
            if instance := known_instance(row.text("gpu")):
                yield row.where, row.text("gpu"), price if column == _PRICE else price * instance.node.gpus
            else:
                yield row.where, row.text("gpu"), price / gpus if gpus and column == _PRICE else price


def _column_name(heading: str) -> str:
    """`Price ($/hr)` and `EUR per hour` name the price. `Price ($/month)` has a word too many."""
    name = column_name(heading)
    words = set(name.split("_"))
    has_sign = any(unicodedata.category(sign) == "Sc" for sign in heading)
    if words <= _PRICE_WORDS and (words & {"price", "cost", "per", "hourly", *_CURRENCIES} or has_sign):
        return _PRICE_OF_ONE if re.search(r"(per[\W_]*|/\s*)gpu|gpu[\W_]*h(ou)?r", heading.lower()) else _PRICE
    return _OTHER_NAMES.get(name, name)


def _is_stray(column: str, number: str) -> bool:
    if column == "gpus":
        return number.isdecimal() and len(number) < 6 and int(number) not in _MACHINE_GPUS
    if column == "version":
        return len(number) > 1
    return column.startswith(_IGNORED) and not (column.startswith("date") and len(number) >= 4)


def _amount_and_currency(cell: str) -> tuple[str, set[str]]:
    """`$2.49/hr` and `2.49 USD` are both 2.49 and the sign $."""
    amount = re.sub(r"[A-Z]{3}", lambda code: _CURRENCIES.get(code[0].lower(), code[0]), _PER_HOUR.sub("", cell))
    currency = {sign for sign in amount if unicodedata.category(sign) == "Sc"}
    currency |= {code for code in _CURRENCIES.values() if code in amount}
    return amount.strip("".join(currency) + " \N{NO-BREAK SPACE}") or cell, currency
