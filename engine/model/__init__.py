"""Format-neutral value types that describe data: layouts, axes, coordinates, file nodes, casts and validity rules."""
