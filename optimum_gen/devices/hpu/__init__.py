"""Intel Gaudi. Only this package imports `habana_frameworks`."""
