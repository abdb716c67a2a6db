"""The machinery behind the CPU stand-in for `habana_frameworks`. Tests import only `stats` from here.

Where a module names the source of a rule, that is a file of HabanaAI/gaudi-pytorch-bridge 1.19, unless it names another
project.
"""
