"""Thin ipywidgets shells over the plots."""

from ewc_nb.widgets.panel import checkbox, dropdown, explore, slider
from ewc_nb.widgets.parameters import parameter_explorer
from ewc_nb.widgets.sweep import SweepWidget

__all__ = ["SweepWidget", "checkbox", "dropdown", "explore", "parameter_explorer", "slider"]
