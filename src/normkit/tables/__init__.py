"""Reading and writing users' tables as people really save them, a row at a time."""

from normkit._exports import publish
from normkit.tables.layout import Layout

__all__ = ["Layout"]

publish(__name__)
