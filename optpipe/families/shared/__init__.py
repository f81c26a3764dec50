"""The base classes and layers that families are made of."""
