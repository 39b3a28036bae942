"""Views of records for people. No torch."""
