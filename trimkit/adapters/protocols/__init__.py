"""The interfaces that an adapter's modules implement. `Framework` maps each protocol to a module name.

The type parameter `M` is the adapter's own model class.
"""
