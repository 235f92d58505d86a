"""Learn land–atmosphere fluxes from eddy-covariance towers and upscale them to the globe."""

__version__ = "0.1.0"
