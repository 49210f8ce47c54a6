"""Result tables: CSV files with a format version, and LaTeX and Markdown. See docs/figures.md."""

from ffd_lab.tables.csv_file import read, write
from ffd_lab.tables.markup import to_latex, to_markdown

__all__ = ["read", "to_latex", "to_markdown", "write"]
