"""Whole tasks, from raw data to predictions. Import `Tagger` and `Localizer` from `structlearn`."""
