"""The results of a sweep: its index file, statistics, table and page."""
