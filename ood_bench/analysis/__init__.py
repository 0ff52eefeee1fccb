"""From records to comparisons: selection, statistics, tables and pages. Never imports torch."""
