"""Writes the workbooks of tests/spreadsheets. It needs `pip install openpyxl xlwt odfpy`."""

import datetime
from pathlib import Path

import openpyxl
import xlwt
from odf import opendocument, table, text

FOLDER = Path(__file__).resolve().parents[1] / "spreadsheets"
UNTIDY = [
    [],
    [None, "My pairs"],
    [],
    [None, "fr", "en", "count", "day"],
    [None, "été", "summer", 3, datetime.date(2024, 2, 29)],
    [],
    [None, "oui", "yes", 0.1 + 0.2, datetime.datetime(2024, 3, 1, 13, 5, 9)],
]
PAIRS = [["fr", "en"], ["été", "summer"], ["oui", "yes"]]


def xlsx(name, sheets, hidden=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    book.properties.creator = None
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(FOLDER / name)


def xls(name, rows):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Pairs")
    dated = xlwt.easyxf(num_format_str="DD/MM/YYYY")
    for row, values in enumerate(rows):
        for column, value in enumerate(values):
            if isinstance(value, datetime.date):
                sheet.write(row, column, value, dated)
            elif value is not None:
                sheet.write(row, column, value)
    book.save(FOLDER / name)


def ods_cell(value):
    if value is None:
        return table.TableCell()
    if isinstance(value, datetime.date):
        return table.TableCell(valuetype="date", datevalue=value.isoformat())
    if not isinstance(value, str):
        return table.TableCell(valuetype="float", value=value)
    cell = table.TableCell(valuetype="string")
    cell.addElement(text.P(text=value))
    return cell


def ods(name, rows):
    book = opendocument.OpenDocumentSpreadsheet()
    sheet = table.Table(name="Pairs")
    for values in rows:
        row = table.TableRow()
        for value in values or [None]:
            row.addElement(ods_cell(value))
        sheet.addElement(row)
    book.spreadsheet.addElement(sheet)
    book.save(str(FOLDER / name))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    xlsx("untidy.xlsx", {"Empty": [], "Pairs": UNTIDY})
    xls("untidy.xls", UNTIDY)
    ods("untidy.ods", UNTIDY)
    other_types = [["time", "duration", "flag"], [datetime.time(9, 30), datetime.timedelta(hours=26), True]]
    xlsx("splits.xlsx", {"Train": PAIRS, "Test": other_types})
    xlsx("notes.xlsx", {"Read me": [["Made by a script"]], "Pairs": PAIRS, "Old": PAIRS[:2]}, hidden=["Old"])
