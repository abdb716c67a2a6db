"""The machinery behind the CPU stand-in for `habana_frameworks`. Tests import only `stats` from here."""
