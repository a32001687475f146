from planner.core import aten
def is_pointwise(name): return aten.is_elementwise(name)
