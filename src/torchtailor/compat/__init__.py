"""Other tools' interfaces, on torchtailor's measurements."""
