"""The backends that decode the chunks of a `ReadPlan` and copy the selected elements, and the choice between them."""
