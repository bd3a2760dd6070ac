"""Readers and writers of tables, event files, sample records and the audit hash chain."""
