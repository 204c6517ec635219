"""The back end of `sidecar --codec copy`. Only its repair processes import a codec."""
