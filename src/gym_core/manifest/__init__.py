"""Manifests, configs, scaffolds and the catalog. Files arrive as text, and leave as text."""
