"""Figures of results. They never touch pyplot's global state."""

from wqljax.experiments.plots.curves import plot_curves
from wqljax.experiments.plots.heatmap import plot_heatmap
from wqljax.experiments.plots.lines import MOST_CURVES
from wqljax.experiments.plots.posteriors import plot_posteriors

__all__ = ["MOST_CURVES", "plot_curves", "plot_heatmap", "plot_posteriors"]
