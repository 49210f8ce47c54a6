"""What the notebooks use: the package's own source to read, and checks of their exercises."""

from ffd_lab.course.exercises import check
from ffd_lab.course.source import show

__all__ = ["check", "show"]
