"""Layered lexicons.

``entries`` reads a file, and ``grammar`` compiles it. A line is cut into ``words``, a ``chart``
finds its longest matches, and ``step`` turns them into edits.
"""
