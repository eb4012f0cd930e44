"""Computes reductions of any size in bounded memory, with results that do not depend on how they are scheduled."""
