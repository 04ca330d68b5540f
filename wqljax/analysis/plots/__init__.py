"""Plots of results. They never touch pyplot's global state."""

from wqljax.analysis.plots.curves import plot_curves
from wqljax.analysis.plots.figures import MOST_CURVES
from wqljax.analysis.plots.heatmap import plot_heatmap
from wqljax.analysis.plots.posteriors import plot_posteriors

__all__ = ["MOST_CURVES", "plot_curves", "plot_heatmap", "plot_posteriors"]
