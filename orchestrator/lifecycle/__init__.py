"""The one lifecycle: record intent → submit → observe and pull → terminate → confirm gone."""
