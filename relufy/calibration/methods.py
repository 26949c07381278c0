"""The methods of `relufy convert`, by value of --activation. The command line imports this, so it needs no torch."""

_RELUFICATION = "relufy.calibration.relufication.method:Relufication"
# Each is a subclass of `pipeline.method.Method`, in the notation of `pkgutil.resolve_name`.
METHODS = {
    "relu": _RELUFICATION,
    "shifted-relu": _RELUFICATION,
    "fatrelu": _RELUFICATION,
    "drelu": _RELUFICATION,
    "threshold": "relufy.calibration.thresholds.method:Thresholding",
}
