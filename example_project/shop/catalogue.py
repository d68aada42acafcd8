"""Reads a CSV file of products. Messages quote the file through repr(), which disarms control characters."""

import csv
import io
import re
from contextlib import suppress

from babel.numbers import NumberFormatError, get_group_symbol, parse_decimal
from bs4 import UnicodeDammit
from django.core.exceptions import ValidationError

from .models import Product

COLUMNS = ("sku", "name", "price", "stock")
ENCODINGS = ["utf-8", "windows-1252"]  # Tried in order, after any byte order mark. Western Excel saves the second.
LOCALES = {".": "en", ",": "de"}  # One for each decimal mark.


class BadRow(Exception):
    pass


def read(data):
    """The rows of a file, as dicts for `product`. Raises ValidationError if the file as a whole cannot be used."""
    decoded = UnicodeDammit(data, user_encodings=ENCODINGS)
    if decoded.contains_replacement_characters:
        raise ValidationError("This is not text in a known encoding. Save it as CSV UTF-8.")
    header, records = _table(decoded.unicode_markup.replace("\0", ""))
    rows, first_lines = [], {}
    for line, cells in records:
        if not any(cells) or _names(cells) == header:
            continue
        row = {"line": line, **{name: cell for name, cell in zip(header, cells, strict=False) if name in COLUMNS}}
        if any(cells[len(header) :]):
            row["problem"] = f"it has {len(cells)} cells for {len(header)} columns. Is a pair of quotes missing?"
        elif row.get("sku") and first_lines.setdefault(row["sku"], line) != line:
            # Rows are imported side by side, so it would be chance which of the two counts.
            row["problem"] = f"sku {row['sku']!r} is also on line {first_lines[row['sku']]}."
        rows.append(row)
    if not rows:
        raise ValidationError("There are no products below the header.")
    # A price such as 9,50 tells how to read 1.200 in the same file.
    marks = {found[1] for row in rows if (found := re.search(r"([.,])\d\d?\D*$", row.get("price", "")))}
    return [{**row, "marks": sorted(marks or LOCALES)} for row in rows]


def product(row):
    """The unsaved product of a row. Raises BadRow."""
    if "problem" in row:
        raise BadRow(row["problem"])
    if empty := [name for name in COLUMNS if not row.get(name)]:
        raise BadRow(f"it has no {' and no '.join(empty)}.")
    if garbled := [name for name in COLUMNS if re.search(r"[\x00-\x1f\x7f-\x9f]", row[name])]:
        raise BadRow(f"{garbled[0]} {row[garbled[0]]!r} has a control character.")
    price, stock = _number(row, "price"), _number(row, "stock")
    if stock != stock.to_integral_value():
        raise BadRow(f"stock {row['stock']!r} is not a whole number.")
    found = Product(sku=row["sku"], name=row["name"], price=price, stock=stock)
    try:
        found.clean_fields()
    except ValidationError as error:
        raise BadRow(" ".join(f"{name} {row[name]!r}: {messages[0]}" for name, messages in error)) from None
    return found


def _table(text):
    """The header, and the records below it. The delimiter is the one with which some line names all columns."""
    for delimiter in ",;\t|":
        for line, cells in _records(text, delimiter, strict=False):
            header = _names(cells)
            if set(COLUMNS) <= set(header):
                if twice := [name for name in COLUMNS if header.count(name) > 1]:
                    raise ValidationError(f"There are two columns named {twice[0]}. Remove or rename one.")
                return header, (record for record in _records(text, delimiter, strict=True) if record[0] > line)
    raise ValidationError(f"No line names the columns {', '.join(COLUMNS)}. Add that header, and save as CSV.")


def _records(text, delimiter, strict):
    """Each record's first line, and its cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, [" ".join(cell.split()) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValidationError(f"Line {line} cannot be read ({error}). Check its quotes.") from None


def _names(cells):
    return [cell.lower() for cell in cells]


def _number(row, name):
    text = re.sub(r"^(€|EUR)|(€|EUR)$", "", row[name]).strip()
    readings = set()
    for locale in map(LOCALES.get, row["marks"]):
        with suppress(NumberFormatError, ArithmeticError):
            readings.add(parse_decimal(re.sub("[ ']", get_group_symbol(locale), text), locale, strict=True).normalize())
    if not readings or not re.fullmatch(r"-?[\d.,' ]+([eE][+-]?\d\d?)?", text):  # Decimal alone takes NaN.
        raise BadRow(f"{name} {row[name]!r} is not a number.")
    if len(readings) > 1:
        either = " or ".join(f"{number:f}" for number in sorted(readings))
        raise BadRow(f"{name} {row[name]!r} could be {either}. Write it without a thousands separator.")
    return readings.pop()
