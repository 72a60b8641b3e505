"""The options that say how to read a file, which ``fit`` and ``predict`` share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from corral.data.files import FileOptions

NaValue = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="Marks a missing value, as -200 might. Repeatable.")
]
Decimal = Annotated[
    str | None, typer.Option(metavar=".|,", help="The decimal mark, if the file does not show it.")
]
DayFirst = Annotated[
    bool | None,
    typer.Option("--day-first/--month-first", help="How to read 01/02/2024, if the file does not show it."),
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="The text encoding, if not UTF-8.")]
Delimiter = Annotated[str | None, typer.Option(metavar="CHARACTER", help="What separates the cells.")]
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Whether the file names its columns.")
]
Sheet = Annotated[
    str | None, typer.Option(metavar="NAME", help="The workbook's sheet; the largest visible one by default.")
]


@dataclass(frozen=True)
class Reading:
    """The values of those options."""

    na_values: list[str] | None = None
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    sheet: str | None = None

    @property
    def file_options(self) -> "FileOptions":
        from corral.data.files import FileOptions

        return FileOptions(
            encoding=self.encoding, delimiter=self.delimiter, header=self.header, sheet=self.sheet
        )
