"""Estimators behind one interface, what they learn from, and their bundles."""
