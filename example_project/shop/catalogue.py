"""Reads a CSV file of products. Messages quote the file through repr(), which disarms control characters."""

import csv
import io
import re
from contextlib import suppress

from babel.numbers import NumberFormatError, get_group_symbol, parse_decimal
from django.core.exceptions import ValidationError

from .models import Product

COLUMNS = ("sku", "name", "price", "stock")
ENCODINGS = {"utf-8-sig": "UTF-8", "cp1252": "Windows-1252 (Excel's plain CSV in Western Europe)", "utf-16": "UTF-16"}
LOCALES = ("en", "de")  # One for each decimal mark.


class BadRow(Exception):
    pass


def read(data, encoding):
    """The rows of a file, as dicts for `product`. Raises ValidationError if the file as a whole cannot be used."""
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise ValidationError("The file is not in this encoding. Choose another, or save it as CSV UTF-8.") from None
    if not text.strip():
        raise ValidationError("The submitted file is empty.")
    header, delimiter, header_line = _header(text)
    rows, first_lines = [], {}
    for line, cells in _records(text, delimiter, strict=True):
        if line <= header_line or not any(names := _names(cells)) or names == header:
            continue
        if set(COLUMNS) <= set(names):
            raise ValidationError(f"Line {line} is a second header, with other columns. Upload each table by itself.")
        row = {name: " ".join(cell.split()) for name, cell in zip(header, cells, strict=False) if name in COLUMNS}
        if len(cells) > len(header):
            row["problem"] = f"it has {len(cells)} cells for {len(header)} columns. Is a pair of quotes missing?"
        elif any("\n" in cell and cell.count(delimiter) >= len(header) - 1 for cell in cells):
            row["problem"] = "a quoted cell takes in what looks like further rows. Close it on this line."
        elif row.get("sku") and first_lines.setdefault(row["sku"], line) != line:
            # Rows are imported side by side, so it would be chance which of the two counts.
            row["problem"] = f"sku {row['sku']!r} is also on line {first_lines[row['sku']]}."
        rows.append({"line": line, **row})
    if not rows:
        raise ValidationError("There are no products below the header.")
    return rows


def product(row):
    """The fields of a row's product. Raises BadRow."""
    if "problem" in row:
        raise BadRow(row["problem"])
    if empty := [name for name in COLUMNS if not row.get(name)]:
        raise BadRow(f"it has no {' and no '.join(empty)}.")
    if garbled := [name for name in COLUMNS if re.search(r"[\x00-\x1f\x7f-\x9f]", row[name])]:
        raise BadRow(f"{garbled[0]} {row[garbled[0]]!r} has a control character.")
    fields = {"sku": row["sku"], "name": row["name"], "price": _number(row, "price"), "stock": _number(row, "stock")}
    if fields["stock"] != int(fields["stock"]):
        raise BadRow(f"stock {row['stock']!r} is not a whole number.")
    try:
        Product(**fields).clean_fields()
    except ValidationError as error:
        raise BadRow(" ".join(f"{name} {row[name]!r}: {messages[0]}" for name, messages in error)) from None
    return fields


def _header(text):
    """The header, the delimiter and the header's line. The delimiter is the one with which a line names all columns."""
    for delimiter in ",;\t|":
        for line, cells in _records(text, delimiter, strict=False):
            header = _names(cells)
            if set(COLUMNS) <= set(header):
                if twice := [name for name in COLUMNS if header.count(name) > 1]:
                    raise ValidationError(f"There are two columns named {twice[0]}. Remove or rename one.")
                return header, delimiter, line
    raise ValidationError(f"No line names the columns {', '.join(COLUMNS)}. Add that header, and save as CSV.")


def _records(text, delimiter, strict):
    """Each record's first line, and its cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValidationError(f"Line {line} cannot be read ({error}). Check its quotes.") from None


def _names(cells):
    return [cell.strip().lower() for cell in cells]


def _number(row, name):
    """Looks at this cell alone. If other rows had a say, one 9,50 would turn their 1,200 into 1.20."""
    text = re.sub(r"^(€|EUR)|(€|EUR)$", "", row[name]).strip()
    readings = set()
    for locale in LOCALES:
        with suppress(NumberFormatError, ArithmeticError):
            readings.add(parse_decimal(re.sub("[ ']", get_group_symbol(locale), text), locale, strict=True).normalize())
    if not readings or not re.fullmatch(r"-?[\d.,' ]+([eE][+-]?\d\d?)?", text):  # Decimal alone takes NaN.
        raise BadRow(f"{name} {row[name]!r} is not a number.")
    if name == "stock":  # A stock of 1,500 cannot be one and a half.
        readings = {number for number in readings if number == int(number)} or readings
    if len(readings) > 1:
        either = " or ".join(f"{number:f}" for number in sorted(readings))
        raise BadRow(f"{name} {row[name]!r} could be {either}. Write it as one of those.")
    return readings.pop()
