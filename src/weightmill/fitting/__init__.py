"""The statistics from which fitted files are made. Only `calibration` loads without torch."""
