"""Batch inference: one bundle answers every row of a table, or every file of a folder."""
