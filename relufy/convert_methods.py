"""The methods of `relufy convert`, by value of --activation. Every command imports this, so it only names them."""

_RELUFICATION = "relufy.calibration.relufication.method:Relufication"
# Each is a subclass of `calibration.pipeline.method.Method`, in the notation of `pkgutil.resolve_name`.
METHODS = {
    "relu": _RELUFICATION,
    "shifted-relu": _RELUFICATION,
    "fatrelu": _RELUFICATION,
    "drelu": _RELUFICATION,
    "threshold": "relufy.calibration.thresholds.method:Thresholding",
}
