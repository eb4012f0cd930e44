"""The controllers, which connect the models, the widgets and the engine."""
