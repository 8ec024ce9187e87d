"""The Gluon kernel of attention residuals."""
