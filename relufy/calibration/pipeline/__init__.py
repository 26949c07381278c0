"""The streamed calibration pipeline that every method plugs into."""
