"""Holds every private name of IPython and ipywidgets that this package uses or overrides."""
