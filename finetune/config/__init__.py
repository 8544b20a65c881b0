"""The options as typed dataclasses, their YAML form, and building the classes that they name."""
